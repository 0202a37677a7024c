apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "spectre.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "spectre.selector" . | nindent 6 }}
