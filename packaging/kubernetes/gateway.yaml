# A gateway for the pods of this namespace that have the label shunter-pool=main. See docs/discovery.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shunter
data:
  # Edits take effect with no restart. Scripts can be further keys here, named as `policy = "mine.rhai"`.
  shunter.toml: |
    [server]
    listen = "0.0.0.0:8000"

    [pools.main]
    policy = "cache_aware"
    kubernetes = [{ selector = "shunter-pool=main", port = "http" }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shunter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shunter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shunter
    spec:
      serviceAccountName: shunter
      enableServiceLinks: false
      # Open streams get `timeouts.drain`, an hour, to end. An idle gateway stops at once.
      terminationGracePeriodSeconds: 3610
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: shunter
          # Build it from packaging/Containerfile and name your own copy. A bare name would pull from a public registry.
          image: registry.invalid/shunter:0.1.0
          args: [serve, --config, /etc/shunter/shunter.toml]
          ports:
            - name: http
              containerPort: 8000
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          lifecycle:
            # The Service takes a moment to stop sending new connections.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # The whole folder: a subPath mount would never see an edit.
            - name: config
              mountPath: /etc/shunter
              readOnly: true
            # Tenants' counts for the day outlast the container here. To outlast the pod, they need `[replicas]`.
            - name: state
              mountPath: /var/lib/shunter
      volumes:
        - name: state
          emptyDir: {}
        - name: config
          configMap:
            name: shunter
---
apiVersion: v1
kind: Service
metadata:
  name: shunter
spec:
  selector:
    app.kubernetes.io/name: shunter
  ports:
    - name: http
      port: 8000
      targetPort: http
