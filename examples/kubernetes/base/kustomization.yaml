apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - disruption-budget.yaml
  - service.yaml

labels:
  - pairs:
      app.kubernetes.io/name: my-agent
    includeSelectors: true

images:
  - name: agent
    newName: registry.example.com/my-agent
    newTag: "1.0"

# The map's name carries a hash of these values, so changing one restarts the pods.
configMapGenerator:
  - name: agent-settings
    literals:
      - SOLACE_BROKER_URL=tcps://broker.example.com:55443
      - SOLACE_BROKER_VPN=default
      - SAM_NAMESPACE=sam-demo
      - SAM_STARTUP_WAIT_SECONDS=300
      - SAM_SHUTDOWN_GRACE_SECONDS=25
      - LOG_FORMAT=json
