apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: big
spec:
  parentRefs:
    - name: inference-gateway  # your Gateway
  rules:
    - matches:
        # Not /: vLLM asks for no key on /metrics, /invocations and others.
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: big-pool}
      timeouts:
        request: 0s  # no limit on a long answer
