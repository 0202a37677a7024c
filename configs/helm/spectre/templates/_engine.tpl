{{/* The target's container, for sidecar. */}}
{{- define "spectre.engine" -}}
{{- $engine := .Values.engine }}
{{- $vllm := eq $engine.type "vllm" }}
{{- $model := required "sidecar needs engine.model" $engine.model }}
{{- $repository := $engine.image.repository | default (ternary "spectre-target-vllm" "spectre-target" $vllm) }}
{{- $ready := ternary "/health" "/ready" $vllm -}}
- name: engine
  image: "{{ $repository }}:{{ $engine.image.tag | default .Chart.AppVersion }}"
  imagePullPolicy: {{ $engine.image.pullPolicy }}
  command: [{{ $engine.type }}, serve]
  args:
    {{- if $vllm }}
    - {{ quote $model }}
    {{- else }}
    - {{ print "--model-path=" $model | quote }}
    - --enable-metrics
    {{- if .Values.secret.engineKey }}
    - --api-key=$(ENGINE_KEY)
    {{- end }}
    {{- end }}
    - {{ print "--served-model-name=" $engine.name | quote }}
    - --host=0.0.0.0
    - --port=30000
    {{- range $engine.args }}
    - {{ quote . }}
    {{- end }}
  env:
    - {name: SPECTRE_TARGET, value: "1"}
    {{- if .Values.secret.engineKey }}
    - name: {{ ternary "VLLM_API_KEY" "ENGINE_KEY" $vllm }}
      valueFrom:
        secretKeyRef: {name: {{ quote .Values.secret.name }}, key: engine-key}
    {{- end }}
    {{- include "spectre.linkKey" . | trim | nindent 4 }}
    - name: HF_TOKEN
      valueFrom:
        secretKeyRef: {name: {{ quote .Values.secret.name }}, key: hf-token, optional: true}
    {{- with $engine.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  ports:
    - {name: engine, containerPort: 30000}
  {{- /* A failed probe runs preStop too, while the gateway stays: hence their own grace periods. */}}
  startupProbe:
    httpGet: {path: {{ $ready }}, port: engine}
    periodSeconds: 10
    failureThreshold: 180  # it downloads the model
    terminationGracePeriodSeconds: 10
  readinessProbe:  # the gateway is ready with only a tail
    httpGet: {path: {{ $ready }}, port: engine}
    periodSeconds: 5
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /health, port: engine}
    periodSeconds: 30
    timeoutSeconds: 25
    failureThreshold: 4
    terminationGracePeriodSeconds: 10
  lifecycle:
    # vLLM aborts its requests on SIGTERM. The gateway's status port is open until it has drained.
    preStop:
      exec:
        command: [bash, -c, "while (: </dev/tcp/127.0.0.1/9000) 2>/dev/null; do sleep 1; done"]
  resources: {{- toYaml $engine.resources | nindent 4 }}
  securityContext: {{- toYaml $engine.securityContext | nindent 4 }}
  volumeMounts:
    - {name: shm, mountPath: /dev/shm}
    - {name: cache, mountPath: /root/.cache}
{{- end }}
