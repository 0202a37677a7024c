# A patch for the target's Deployment. Its engine needs a readiness probe of its own, since the
# gateway is ready with only a tail, and a preStop sleep that outlasts shutdown.delay.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
spec:
  template:
    metadata:
      labels: {spectre-gateway: "true"}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9000"
        prometheus.io/path: /spectre/metrics
    spec:
      terminationGracePeriodSeconds: 660  # above shutdown.delay and shutdown.drain together
      containers:
        - name: gateway
          image: spectre-gateway
          env:
            - name: SPECTRE_LINK_KEY
              valueFrom:
                secretKeyRef: {name: spectre, key: link-key}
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
          resources:
            # No limit on CPU: a throttled gateway sends its drafts late.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            # Whole folders: Kubernetes never updates a subPath.
            - {name: config, mountPath: /etc/spectre, readOnly: true}
            - {name: keys, mountPath: /etc/spectre-keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: spectre}
        - name: keys
          secret: {secretName: spectre}
        - name: tmp
          emptyDir: {}
