# One pod, with its conversations on a volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - volume.yaml

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: agent
      spec:
        replicas: 1
        template:
          spec:
            securityContext:
              # Lets the pod write to a new volume. Remove it on OpenShift, which assigns its own.
              fsGroup: 10001
              fsGroupChangePolicy: OnRootMismatch
            containers:
              - name: agent
                volumeMounts:
                  - name: state
                    mountPath: /var/lib/agent
            volumes:
              - name: state
                persistentVolumeClaim:
                  claimName: agent-state
            affinity:
              # It starts only when every other pod of the agent has ended. All nodes have the
              # same OS, so this holds for the whole cluster.
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/os
                    labelSelector:
                      matchLabels:
                        app.kubernetes.io/name: my-agent
