  # Hands its input to one agent, and returns that agent's output.
  - name: $name
    app_module: solace_agent_mesh.workflow.app
    broker: {<<: *broker}
    app_config:
      namespace: ${NAMESPACE}
      name: $name
      artifact_service: *artifacts
      session_service: {type: memory}
      agent_card_publishing: {interval_seconds: 1}
      agent_discovery: {enabled: true}
      default_node_timeout_seconds: 30
      workflow:
        description: Runs $agent as its only step.
        input_schema: $input_schema
        nodes:
          - {id: step, type: agent, agent_name: $agent}
        output_mapping: {answer: "{{step.output}}"}
