apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: spectre
spec:
  selector:
    matchLabels: {spectre-gateway: "true"}
  podMetricsEndpoints:
    - {port: status, path: /spectre/metrics}
