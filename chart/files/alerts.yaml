{{- /* A ServiceMonitor's job is the name of its Service. */}}
{{- $pods := printf "job=%q, namespace=%q" (include "agent.name" .) .Release.Namespace }}
{{- $limits := .Values.metrics.prometheusRule }}
rules:
  - alert: SamAgentDown
    expr: absent(up{ {{- $pods -}} } == 1)
    for: 5m
    labels:
      severity: critical
      job: {{ include "agent.name" . | quote }}
      namespace: {{ quote .Release.Namespace }}
    annotations:
      summary: No pod of the agent answers Prometheus.
      description: Look at the pods' events, and at the log of their last run.

  - alert: SamAgentBrokerDisconnected
    expr: sam_broker_connected{ {{- $pods -}} } == 0
    for: 3m
    labels: { severity: critical }
    annotations:
      summary: A pod has no connection to the broker.
      description: It takes no requests from the mesh. It reconnects by itself, and its log says why it cannot.

  - alert: SamAgentDatabaseDisconnected
    expr: sam_database_connected{ {{- $pods -}} } == 0
    for: 3m
    labels: { severity: critical }
    annotations:
      summary: A pod has no connection to the database.
      description: It takes no requests. It reconnects by itself, and its log says why it cannot.

  - alert: SamAgentTurnsFailing
    expr: >-
      sum by (namespace, job) (rate(sam_turns_total{ {{- $pods }}, outcome="failed"}[10m]))
      / sum by (namespace, job) (rate(sam_turns_total{ {{- $pods -}} }[10m]))
      > {{ $limits.failureRatio }}
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: Many of the agent's requests fail.
      description: The log has the error of each.

  - alert: SamAgentBacklog
    expr: >-
      histogram_quantile(0.95, sum by (namespace, job, agent, le) (rate(sam_queue_wait_seconds_bucket{ {{- $pods -}} }[10m])))
      > {{ $limits.queueWaitSeconds }}
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: Requests wait long before the graph starts.
      description: Add replicas, or raise SAM_MAX_CONCURRENT_REQUESTS if the pods have CPU and memory to spare.

  - alert: SamAgentRefusingRequests
    expr: >-
      sum by (namespace, job, agent, reason) (rate(sam_refusals_total{ {{- $pods }}, reason=~"busy|unavailable|expired"}[5m]))
      > 0
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: The agent keeps turning requests away.
      description: If the reason is busy or expired, add replicas. If it is unavailable, look at the database.

  - alert: SamAgentCrashing
    expr: sum by (namespace, job) (rate(sam_redeliveries_total{ {{- $pods }}, kind="resumed"}[10m])) > 0
    for: 30m
    labels: { severity: warning }
    annotations:
      summary: Pods keep leaving their work for others to finish.
      description: Look for pods that ran out of memory, or whose tasks outlast shutdownGraceSeconds.

  - alert: SamAgentStuckThreads
    expr: sam_stuck_threads{ {{- $pods -}} } > 128
    for: 5m
    labels: { severity: warning }
    annotations:
      summary: Sync nodes run on after their tasks have ended.
      description: When 256 tasks have left threads behind, the pod fails its probes. Give the graph's blocking calls a timeout.

  {{- with include "agent.claim" . }}
  {{- $volume := printf "namespace=%q, persistentvolumeclaim=%q" $.Release.Namespace . }}

  - alert: SamAgentVolumeFilling
    expr: >-
      kubelet_volume_stats_available_bytes{ {{- $volume -}} }
      / kubelet_volume_stats_capacity_bytes{ {{- $volume -}} }
      < 0.15
    for: 5m
    labels: { severity: warning }
    annotations:
      summary: The agent's volume is nearly full.
      description: When it is full, the agent refuses new requests. Enlarge the claim, or set SAM_RETENTION_DAYS.
  {{- end }}
