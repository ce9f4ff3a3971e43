apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  # In a rolling update, the new pod would wait for the old one's volume, and the old one for it.
  strategy:
    type: Recreate
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "10000"
        prometheus.io/path: /metrics
        # Keeps an Istio sidecar for all of terminationGracePeriodSeconds, and not for 5 s.
        proxy.istio.io/config: "terminationDrainDuration: 45s"
    spec:
      # Above SAM_SHUTDOWN_GRACE_SECONDS, with time left to hand back unfinished work.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      # A Service named sam-http would otherwise overwrite SAM_HTTP_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: agent
          image: agent
          envFrom:
            - configMapRef:
                name: agent-settings
            # kubectl create secret generic agent-secrets --from-env-file secrets.env
            - secretRef:
                name: agent-secrets
          # `kubectl describe pod` then shows why the agent exited.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - name: http
              containerPort: 10000
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service stop sending HTTP requests before the drain refuses them.
            preStop:
              sleep: { seconds: 5 }
          resources:
            # GKE Autopilot refuses less CPU for a pod with anti-affinity, which the overlays add.
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir:
            sizeLimit: 256Mi
