# Replicas have a Deployment of their own. Were it that of one-replica, a switch would roll from one
# overlay to the other, and the old pod and the new ones would wait for each other.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-replicas
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  # kustomization.yaml copies these two from the Deployment `agent`, so make changes there.
  selector:
    matchLabels: {}
  template: {}
