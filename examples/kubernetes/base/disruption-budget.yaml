apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agent
spec:
  # minAvailable would let a single replica block a node's drain for ever.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: my-agent
