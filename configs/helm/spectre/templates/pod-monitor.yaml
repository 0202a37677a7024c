{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "spectre.metadata" . | nindent 2 }}
    {{- with .Values.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {{- include "spectre.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: status, path: /spectre/metrics}
    {{- if eq .Values.mode "sidecar" }}
    - {port: engine, path: /metrics}
    {{- end }}
{{- end }}
