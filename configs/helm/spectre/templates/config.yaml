{{- $sidecar := eq .Values.mode "sidecar" }}
{{- $settings := omit .Values.config "models" }}
{{- if and .Values.secret.clientKeys (not $sidecar) }}
{{- $settings = merge $settings (dict "client_keys_file" "/etc/spectre-keys/client-keys") }}
{{- end }}

{{- /*
The first model gets the requests that name none, such as /metrics and /health, but Helm sorts a
map's keys. So the order is: the pod's own engine, the models with drafters, the rest.
*/}}
{{- $models := deepCopy (.Values.config.models | default dict) }}
{{- $order := list }}
{{- if $sidecar }}
{{- $name := required "sidecar needs engine.name" .Values.engine.name }}
{{- $own := get $models $name }}
{{- if or (not (hasKey $models $name)) (hasKey ($own | default dict) "urls") }}
{{- fail (printf "config.models needs the entry %q (engine.name), without urls" $name) }}
{{- end }}
{{- $_ := set $own "urls" (list "http://127.0.0.1:30000") }}
{{- $order = list $name }}
{{- end }}
{{- range $name, $model := $models }}
{{- $_ := required (printf "config.models.%s needs urls" $name) $model.urls }}
{{- if $model.drafters }}
{{- $order = append $order $name }}
{{- end }}
{{- if $.Values.secret.engineKey }}
{{- $_ := merge $model (dict "key_file" "/etc/spectre-keys/engine-key") }}
{{- end }}
{{- end }}
{{- $order = concat $order (keys $models | sortAlpha) | uniq }}
{{- $_ := required "config.models needs a model" (first $order) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "spectre.metadata" . | nindent 2 }}
data:
  spectre.yaml: |
    listen: 0.0.0.0:8000
    status_listen: 0.0.0.0:9000
    shutdown:
      delay: {{ int .Values.shutdown.delaySeconds }}s
      drain: {{ int .Values.shutdown.drainSeconds }}s
    {{- with $settings }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    models:
      {{- range $order }}
      {{- toYaml (pick $models .) | nindent 6 }}
      {{- end }}
