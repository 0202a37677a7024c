apiVersion: v1
kind: Service
metadata: {{- include "spectre.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.mode "sidecar" }}
  clusterIP: None  # each pod is an address to your router
  {{- end }}
  selector: {{- include "spectre.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
