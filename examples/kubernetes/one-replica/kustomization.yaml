# One pod on a temporary queue, with conversations in memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: agent
      spec:
        replicas: 1
        # In a rolling update, the old pod and the new one would both answer every request.
        strategy:
          type: Recreate
