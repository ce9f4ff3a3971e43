# One release runs one agent's image. Only image.repository and broker.url are required.

image:
  # Your agent's image, such as registry.example.com/my-agent. It may end in a tag.
  repository: ""
  tag: ""
  # sha256:... It wins over the tag.
  digest: ""
  # Empty: Kubernetes pulls `latest` always, and any other tag once.
  pullPolicy: ""
imagePullSecrets: []

# More than one needs a database.
replicaCount: 1

broker:
  # Such as tcps://broker.example.com:55443. Leave it empty for an agent that serves only HTTP.
  url: ""
  vpn: default
  username: ""
  # The Secret that holds the password, and its key. A new password needs no restart.
  existingSecret: ""
  passwordKey: password
  # Or the password itself, which Helm then keeps in the release's history.
  password: ""
  # A ConfigMap with the PEM files of a private certificate authority.
  trustStoreConfigMap: ""

sam:
  # SAM's namespace, which is `global.persistence.namespaceId` in SAM's own chart.
  namespace: sam-demo

queue:
  # `shared` is the durable queue, on which requests wait through a restart. `temporary` ends with
  # the pod. Empty: durable, but a single pod takes a temporary one if the broker allows no other.
  type: ""
  # Empty: NAMESPACE/q/a2a/AGENT.
  name: ""

database:
  # The Secret that holds a postgresql:// URL, and its key.
  existingSecret: ""
  urlKey: url

# Without a database, the conversations are on a volume. Its claim outlives `helm uninstall`.
persistence:
  # False: they are lost when the pod is replaced.
  enabled: true
  size: 8Gi
  # Empty: the cluster's default. Choose a disk, and not a network file system.
  storageClass: ""
  # A claim of your own, in place of the chart's.
  existingClaim: ""
  # With a database, run one pod on the claim, which moves the conversations to the database.
  # `helm upgrade` finds out by itself when to do that. `helm template` and Argo CD need this.
  moveToDatabase: false

# A2A over HTTP. Probes and metrics are served either way.
http:
  enabled: false
  # Who may call. Choose at least one of the four.
  # The Secret that holds a bearer token, and its key.
  existingSecret: ""
  tokenKey: token
  # Those who bring a JWT from this issuer.
  oidc:
    issuer: ""
    audience: ""
    # Only these subjects, e-mail addresses, domains or roles: ["@example.com", "role:billing"].
    # Issuers such as Google and Entra need it. ["*"] admits all who have the card's scopes.
    allow: []
  # Those whom the `auth` of the agent's langgraph.json admits.
  projectAuth: false
  # Anyone who reaches the port.
  allowAnonymous: false

# Any other setting, or a variable of the graph, such as `SAM_MAX_CONCURRENT_REQUESTS: 32`.
# A map or a list is written as JSON.
env: {}
# Secrets and ConfigMaps whose keys become variables, such as `- secretRef: {name: model-keys}`.
envFrom: []
# Secrets to mount as files. Each sets a variable that ends in _FILE to the file's path, as in
# `SOLACE_BROKER_AUTH_TOKEN_FILE: {name: broker-token, key: token}`.
secretFiles: {}

# How long a new pod waits for the broker and the database before it exits.
startupWaitSeconds: 300
# How long running tasks get when a pod stops.
shutdownGraceSeconds: 25
# How long a stopping pod goes on serving HTTP first, while the Service and the Ingress drop it.
preStopSeconds: 5

resources:
  # GKE Autopilot refuses less CPU for a pod with anti-affinity, which this one has.
  requests: { cpu: 500m, memory: 256Mi }
  limits: { memory: 1Gi }

service:
  type: ClusterIP
  port: 10000
  annotations: {}

ingress:
  enabled: false
  className: ""
  annotations: {}
  host: ""
  # The Secret with the certificate for that host.
  tlsSecretName: ""
  # Not all of /, because /metrics needs no token.
  paths:
    - { path: /, pathType: Exact }
    # ingress-nginx refuses a dot in an Exact path.
    - { path: /.well-known/agent-card.json, pathType: ImplementationSpecific }
    - { path: /.well-known/agent.json, pathType: ImplementationSpecific }

networkPolicy:
  enabled: false
  # The peers that may reach the pods, such as the ingress controller and Prometheus. Empty: none.
  from: []
  # Egress rules, to which DNS is added. Empty: the pods may call anything.
  egress: []

# Scales on the length of the queue. Needs KEDA, a database and queue.name.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 10
  # The requests for each replica, counting those that run and those that wait.
  targetMessageCount: 50
  # The broker's management API, such as https://broker.example.com:943, and a login that may read it.
  semp:
    url: ""
    existingSecret: ""
    usernameKey: username
    passwordKey: password
  # A HorizontalPodAutoscaler's `behavior`.
  behavior: {}

metrics:
  # The first two need the Prometheus Operator. Their labels are for its selectors.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # The share of turns that may fail, and how long the slowest twentieth may wait to start.
    failureRatio: 0.05
    queueWaitSeconds: 60
    # The names of alerts to leave out.
    disabled: []
  # A ConfigMap for Grafana's sidecar. One is enough for all agents.
  dashboard:
    enabled: false
    labels: { grafana_dashboard: "1" }
    annotations: {}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

serviceAccount:
  create: true
  # Empty: the release's name, or `default` if none is created.
  name: ""
  # With azure.workload.identity/client-id, the pods get the label that AKS also needs.
  annotations: {}

startupProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 60
# Two minutes, which is how long a replica keeps its work while a node blocks the process.
livenessProbe:
  httpGet: { path: /healthz, port: http }
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 12
readinessProbe:
  httpGet: { path: /readyz, port: http }
  periodSeconds: 5
  timeoutSeconds: 5

# No user is named, so the image's applies, or the one that OpenShift assigns.
# Elsewhere, a pod with a claim gets fsGroup 10001 unless you name another.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

# Empty: the release's name.
fullnameOverride: ""
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Empty: replicas spread over the nodes, as far as they can.
topologySpreadConstraints: []
tmpSizeLimit: 256Mi
extraVolumes: []
extraVolumeMounts: []
