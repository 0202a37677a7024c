# front-door: gateways in front of engines that already run.
# sidecar: pods of one target engine and one gateway, behind your router.
mode: front-door
replicas: 2

image:
  repository: spectre-gateway
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent

# The gateway's config (docs/config.md). A change reloads the pods and restarts none.
# The chart sets listen, status_listen and shutdown, and keys come from the Secret.
config:
  models: {}

shutdown:
  delaySeconds: 15  # for load balancers to drop the pod
  drainSeconds: 600  # for open requests

# A Secret of yours, which the gateway sees in /etc/spectre-keys. Turn off what it does not hold.
secret:
  name: spectre
  clientKeys: true  # client-keys; a sidecar leaves clients to its engine
  engineKey: true  # engine-key: the engine's, and that of each model without a key_file
  linkKey: true  # link-key

args: []  # more flags for `spectre serve`, such as --workers=2
env: []
resources:
  # No limit on CPU: a throttled gateway sends its drafts late.
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 2Gi}
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}

# Only for sidecar.
engine:
  type: vllm  # or sglang
  model: ""  # a hub name or a folder
  name: ""  # the served name; its entry in config.models takes no urls
  image:
    repository: ""  # spectre-target-vllm, or spectre-target for sglang
    tag: ""
    pullPolicy: IfNotPresent
  args: []
  env: []
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  securityContext:
    allowPrivilegeEscalation: false
  sharedMemory: 8Gi
  cache: {}  # a volume for /root/.cache, such as {persistentVolumeClaim: {claimName: models}}

podMonitor:
  enabled: false  # needs the Prometheus Operator
  labels: {}

podLabels: {}
podAnnotations: {}
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}
