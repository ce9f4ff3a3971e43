# Pods that act as one agent, through one durable queue and Postgres.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - deployment.yaml

configMapGenerator:
  - name: agent-settings
    behavior: merge
    literals:
      # Fail, and do not fall back to a temporary queue, if the broker allows no durable one.
      - SAM_QUEUE_TYPE=shared
      - SAM_DATABASE_URL_FILE=/run/secrets/database/url

patches:
  - path: pod.yaml

replacements:
  - source: { kind: Deployment, name: agent, fieldPath: spec.template.spec.containers.0.image }
    targets:
      - select: { kind: Deployment, name: agent }
        fieldPaths: [spec.template.spec.initContainers.0.image]
  - source: { kind: Deployment, name: agent, fieldPath: spec.template }
    targets:
      - select: { kind: Deployment, name: agent-replicas }
        fieldPaths: [spec.template]
  - source: { kind: Deployment, name: agent, fieldPath: spec.template.metadata.labels }
    targets:
      - select: { kind: Deployment, name: agent-replicas }
        fieldPaths: [spec.selector.matchLabels]
