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
        template:
          spec:
            affinity:
              # It starts only when every other pod of the agent has ended. All nodes have the
              # same OS, so this holds for the whole cluster.
              podAntiAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  - topologyKey: kubernetes.io/os
                    labelSelector:
                      matchLabels:
                        app.kubernetes.io/name: my-agent
