# `kubectl delete -k` deletes these two, and the conversations with them. The annotations keep
# Argo CD and Flux from doing so.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: agent-state
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 8Gi
---
# Marks that the conversations are on the claim. While it exists, no pod of many-replicas starts.
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-on-volume
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
data:
  steps: |
    The agent's conversations are on its volume, and one pod must move them to the database before replicas start.
      1. kubectl delete deployment agent-replicas && kubectl apply -k one-replica
      2. With SAM_DATABASE_URL in the Secret: kubectl rollout restart deployment/agent
      3. kubectl rollout status deployment/agent && kubectl delete configmap agent-on-volume
      4. kubectl apply -k many-replicas
      To leave the conversations behind instead, only delete that ConfigMap.
