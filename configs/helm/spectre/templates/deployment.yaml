{{- $sidecar := eq .Values.mode "sidecar" }}
{{- $secret := .Values.secret }}
{{- $labels := include "spectre.selector" . | fromYaml }}
{{- $_ := set $labels "spectre-gateway" "true" }}
{{- if $sidecar }}
{{- /* llm-d's endpoint picker chooses the names of the engine's metrics by this. */}}
{{- $_ := set $labels "llm-d.ai/engine-type" .Values.engine.type }}
{{- end }}
{{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9000" "prometheus.io/path" "/spectre/metrics" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "spectre.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{- include "spectre.selector" . | nindent 6 }}
  {{- if $sidecar }}
  progressDeadlineSeconds: 3600  # a drain, then a model's download
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  {{- else }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- end }}
  template:
    metadata:
      labels: {{- merge $labels .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- mergeOverwrite $scrape .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service called vllm would set VLLM_PORT
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 45 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "spectre.selector" . | nindent 14 }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        {{- if $sidecar }}
        {{- include "spectre.engine" . | nindent 8 }}
        {{- end }}
        - name: gateway
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/spectre/spectre.yaml
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          {{- if or $secret.linkKey .Values.env }}
          env:
            {{- include "spectre.linkKey" . | trim | nindent 12 }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 9000}
          startupProbe:
            httpGet: {path: /spectre/live, port: status}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /spectre/ready, port: status}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /spectre/live, port: status}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            # Whole folders: Kubernetes never updates a subPath.
            - {name: config, mountPath: /etc/spectre, readOnly: true}
            - {name: keys, mountPath: /etc/spectre-keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ quote .Release.Name }}}
        - name: keys
          secret:
            secretName: {{ quote $secret.name }}
            optional: {{ not (or $secret.engineKey (and $secret.clientKeys (not $sidecar))) }}
        - name: tmp
          emptyDir: {}
        {{- if $sidecar }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.engine.sharedMemory }}}
        - name: cache
          {{- .Values.engine.cache | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- end }}
