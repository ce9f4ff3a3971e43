# The orchestrator, a second native agent and the Web UI gateway. sam.py sets the variables, and
# appends workflow.yaml once for each workflow.
log:
  stdout_log_level: INFO
  log_file_level: ERROR
  log_file: errors.log

shared_config:
  - broker: &broker
      dev_mode: false
      broker_url: ${SOLACE_BROKER_URL}
      broker_username: default
      broker_password: default
      broker_vpn: default
      temporary_queue: true
  - model: &model
      model: openai/scripted
      api_base: ${MODEL_URL}
      api_key: unused
      num_retries: 0
  - artifacts: &artifacts
      type: filesystem
      base_path: ./artifacts
      artifact_scope: namespace
  - agent: &agent
      namespace: ${NAMESPACE}
      model: *model
      instruction: Follow the script.
      supports_streaming: true
      stream_batching_threshold_bytes: 0  # SAM's default is 100
      artifact_service: *artifacts
      artifact_handling_mode: reference
      agent_card_publishing: {interval_seconds: 1}
      agent_discovery: {enabled: true}
      inter_agent_communication:
        allow_list: ["*"]
        request_timeout_seconds: 30

apps:
  - name: orchestrator
    app_module: solace_agent_mesh.agent.sac.app
    broker: {<<: *broker}
    app_config:
      <<: *agent
      agent_name: OrchestratorAgent
      display_name: Orchestrator
      session_service: {type: memory, default_behavior: PERSISTENT}
      agent_card:
        description: Delegates work to other agents.
        defaultInputModes: [text]
        defaultOutputModes: [text, file]

  - name: echo
    app_module: solace_agent_mesh.agent.sac.app
    broker: {<<: *broker}
    app_config:
      <<: *agent
      agent_name: EchoAgent
      display_name: Echo
      session_service: {type: memory, default_behavior: PERSISTENT}
      agent_card:
        description: Repeats what it is told.
        skills:
          - {id: echo, name: Echo, description: Repeats text.}

  - name: webui
    app_module: solace_agent_mesh.gateway.http_sse.app
    broker: {<<: *broker}
    app_config:
      namespace: ${NAMESPACE}
      gateway_id: webui
      session_secret_key: local-test-only
      fastapi_host: 127.0.0.1
      fastapi_port: ${GATEWAY_PORT}
      model: *model
      artifact_service: *artifacts
      session_service: {type: sql, database_url: "sqlite:///webui.db"}
      # With it, SAM's writers block each other in SQLite, and a browser waits 20 s for an answer.
      task_logging: {enabled: false}
      scheduler_service: {enabled: true}
      system_purpose: A local test mesh.
      response_format: Answer in Markdown.
