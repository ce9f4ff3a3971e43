# Two replicas of the calculator on a real Solace broker and Postgres, for one machine.
#   make image
#   docker compose -f examples/compose/compose.yaml up --build --wait
#   docker compose -f examples/compose/compose.yaml exec agent sam-langgraph agents
name: sam-langgraph

services:
  agent:
    build: ../calculator
    deploy:
      replicas: 2
    environment:
      SOLACE_BROKER_URL: tcp://broker:55555
      SAM_NAMESPACE: sam-demo
      SAM_DATABASE_URL: postgresql://agent:agent@postgres/agent
    depends_on:
      broker: { condition: service_healthy }
      postgres: { condition: service_healthy }
    restart: unless-stopped
    # The default of 10 s would cut the 25 s drain short.
    stop_grace_period: 40s
    read_only: true
    tmpfs: [/tmp]
    # Without SAM_DATABASE_URL, the conversations are here. With it, they move to Postgres.
    volumes:
      - agent:/var/lib/agent
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  broker:
    image: solace/solace-pubsub-standard:latest
    # The broker ties its stored state to its host name.
    hostname: broker
    shm_size: 1g
    ulimits:
      core: -1
      nofile: { soft: 2448, hard: 1048576 }
    environment:
      username_admin_globalaccesslevel: admin
      username_admin_password: admin
      system_scaling_maxconnectioncount: "100"
    ports:
      - 127.0.0.1:55554:55555 # tcp; macOS reserves 55555
      - 127.0.0.1:8008:8008 # ws, which SAM uses by default
      - 127.0.0.1:8080:8080 # the broker's console
    volumes:
      - broker:/var/lib/solace
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://localhost:5550/health-check/guaranteed-active"]
      interval: 5s
      start_period: 180s

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: agent
      POSTGRES_PASSWORD: agent
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new database listens on its socket only.
      test: [CMD, pg_isready, --host, localhost, --username, agent]
      interval: 2s
      start_period: 60s

volumes:
  agent:
  broker:
  postgres:
