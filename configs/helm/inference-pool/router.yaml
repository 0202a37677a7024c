# Values for llm-d's chart llm-d-router-gateway, which makes the endpoint picker and the pool.
# The pool takes that release's name: big-pool.
router:
  modelServers:
    type: vllm
    matchLabels:
      app.kubernetes.io/name: spectre
      app.kubernetes.io/instance: big
    targetPorts:
      - number: 8000  # the gateway; the engine's own port would serve without drafts
