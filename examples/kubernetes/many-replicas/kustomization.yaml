# Pods that act as one agent, through a shared queue and Postgres.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - deployment.yaml

configMapGenerator:
  - name: agent-settings
    behavior: merge
    literals:
      - SAM_QUEUE_TYPE=shared
      - SAM_DATABASE_URL_FILE=/run/secrets/database/url

patches:
  - path: pod.yaml

replacements:
  - source: { kind: Deployment, name: agent, fieldPath: spec.template }
    targets:
      - select: { kind: Deployment, name: agent-replicas }
        fieldPaths: [spec.template]
  - source: { kind: Deployment, name: agent, fieldPath: spec.template.metadata.labels }
    targets:
      - select: { kind: Deployment, name: agent-replicas }
        fieldPaths: [spec.selector.matchLabels]
