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
      # Fails while the conversations are still on the claim of one-replica, and says how to move them.
      initContainers:
        - name: check-moved
          image: agent # kustomization.yaml copies the agent's
          command: [sh, -c, 'printf %s "$STEPS"; test -z "$STEPS"']
          env:
            - name: STEPS
              valueFrom:
                configMapKeyRef: { name: agent-on-volume, key: steps, optional: true }
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 32Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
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
