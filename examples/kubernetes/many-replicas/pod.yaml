# How a replica differs from the base's pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  # Stops the pod of one-replica. See deployment.yaml.
  replicas: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/component: replica
    spec:
      affinity:
        # It starts only when the pod of one-replica has ended. All nodes have the same OS, so
        # this holds for the whole cluster.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/os
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: my-agent
                matchExpressions:
                  - { key: app.kubernetes.io/component, operator: NotIn, values: [replica] }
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
            # The agent reads SAM_DATABASE_URL_FILE instead, which follows the Secret as it changes.
            - name: SAM_DATABASE_URL
              value: ""
          volumeMounts:
            - name: database
              mountPath: /run/secrets/database
              readOnly: true
      volumes:
        - name: database
          secret:
            secretName: agent-secrets
            # Named here so that no pod starts without it.
            items:
              - { key: SAM_DATABASE_URL, path: url }
