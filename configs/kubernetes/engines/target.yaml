apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: spectre-target}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  template:
    metadata:
      labels: {app.kubernetes.io/name: spectre-target}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service called sglang would set SGLANG_PORT
      terminationGracePeriodSeconds: 660  # the preStop sleep, then ten minutes for open requests
      containers:
        - name: engine
          image: spectre-target
          command: [sglang, serve]
          args:
            - --model-path=Qwen/Qwen3-32B
            - --served-model-name=big
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(ENGINE_KEY)
          env:
            - {name: SPECTRE_TARGET, value: "1"}
            - name: ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: spectre, key: engine-key}
            - name: SPECTRE_LINK_KEY
              valueFrom:
                secretKeyRef: {name: spectre, key: link-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: spectre, key: hf-token, optional: true}
          ports:
            - {name: engine, containerPort: 30000}
          startupProbe:
            httpGet: {path: /ready, port: engine}
            periodSeconds: 10
            failureThreshold: 180  # it downloads the model
          readinessProbe:
            httpGet: {path: /ready, port: engine}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: engine}  # generates a token if the engine is idle
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 4
          lifecycle:
            # An idle SGLang exits within 5 s of SIGTERM. Gateways may send to it until their DNS
            # caches (30 s) and their next lookup (5 s) have dropped it.
            preStop:
              exec:
                command: [sleep, "40"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache
          emptyDir: {}
---
# Headless, so that each pod is an address and so a replica to the gateway.
apiVersion: v1
kind: Service
metadata:
  name: target
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: spectre-target}
  ports:
    - {name: http, port: 30000, targetPort: engine}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: target
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: spectre-target}
