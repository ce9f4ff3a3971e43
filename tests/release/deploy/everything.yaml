# Values that turn on every part of the chart.
image: { repository: registry.example.com/my-agent, tag: "1.0", pullPolicy: IfNotPresent }
imagePullSecrets: [{ name: registry }]
broker:
  url: tcps://broker.example.com:55443
  vpn: agents
  username: my-agent
  password: "it's $(secret)"
  trustStoreConfigMap: authorities
queue: { name: acme/q/a2a/MyAgent }
database: { existingSecret: postgres, urlKey: uri }
http: { enabled: true, existingSecret: callers }
env: { SAM_MAX_CONCURRENT_REQUESTS: 32, SAM_ARTIFACT_DIR: /artifacts/sam }
envFrom: [{ secretRef: { name: model-keys } }]
secretFiles: { AGENT_CONTEXT_FILE: { name: context, key: context.json } }
service: { port: 80, annotations: { team: billing } }
ingress: { enabled: true, className: nginx, host: agent.example.com, tlsSecretName: certificate }
networkPolicy:
  enabled: true
  from: [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: monitoring } } }]
  egress: [{ ports: [{ port: 55443 }, { port: 5432 }, { port: 443 }] }]
autoscaling:
  enabled: true
  minReplicas: 2
  semp: { url: "https://broker.example.com:943/", existingSecret: semp }
  behavior: { scaleDown: { stabilizationWindowSeconds: 600 } }
metrics:
  serviceMonitor: { enabled: true, labels: { release: prometheus } }
  prometheusRule: { enabled: true, labels: { release: prometheus } }
  dashboard: { enabled: true, annotations: { grafana_folder: Agents } }
serviceAccount: { annotations: { eks.amazonaws.com/role-arn: "arn:aws:iam::123456789012:role/agent" } }
podAnnotations: { team: billing }
podLabels: { team: billing }
priorityClassName: agents
nodeSelector: { pool: agents }
tolerations: [{ key: agents, operator: Exists }]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - { topologyKey: kubernetes.io/hostname, labelSelector: { matchLabels: { app: noisy } } }
extraVolumes: [{ name: artifacts, persistentVolumeClaim: { claimName: sam-artifacts } }]
extraVolumeMounts: [{ name: artifacts, mountPath: /artifacts }]
