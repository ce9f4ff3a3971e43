  # SAM's A2A proxy. sam.py appends it to the apps of sam.yaml.
  - name: proxy
    app_module: solace_agent_mesh.agent.proxies.a2a.app
    broker: {<<: *broker}
    app_config:
      namespace: ${NAMESPACE}
      artifact_service: *artifacts
      discovery_interval_seconds: 2
      proxied_agents:
        - {name: Proxied, display_name: Proxied, url: "${url}"}
