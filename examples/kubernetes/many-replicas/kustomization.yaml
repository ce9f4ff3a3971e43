# Pods that act as one agent, through a shared queue and Postgres.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

configMapGenerator:
  - name: agent-settings
    behavior: merge
    literals:
      - SAM_QUEUE_TYPE=shared

patches:
  - path: deployment.yaml
