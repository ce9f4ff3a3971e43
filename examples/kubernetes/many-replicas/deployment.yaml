apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: my-agent
      containers:
        - name: agent
          env:
            # Named here so that no pod starts without it.
            - name: SAM_DATABASE_URL
              valueFrom:
                secretKeyRef: { name: agent-secrets, key: SAM_DATABASE_URL }
          lifecycle:
            # Lets the Service stop sending HTTP requests before the drain refuses them.
            preStop:
              sleep: { seconds: 5 }
