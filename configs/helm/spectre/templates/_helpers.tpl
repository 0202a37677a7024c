{{- define "spectre.selector" -}}
app.kubernetes.io/name: spectre
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "spectre.metadata" -}}
name: {{ quote .Release.Name }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "spectre.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "spectre.linkKey" -}}
{{- if .Values.secret.linkKey }}
- name: SPECTRE_LINK_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.secret.name }}, key: link-key}
{{- end }}
{{- end }}
