# In place of router.yaml, for an endpoint picker that you run yourself.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: big-pool
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: spectre
      app.kubernetes.io/instance: big
  targetPorts:
    - number: 8000  # the gateway; the engine's own port would serve without drafts
  endpointPickerRef:
    name: big-pool-epp  # the picker's Service
    port: {number: 9002}
    failureMode: FailOpen
