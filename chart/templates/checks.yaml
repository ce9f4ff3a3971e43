{{- /* Renders nothing. Refuses values that would not run, or would lose data or repeat requests. */}}
{{- $problems := list }}
{{- with .Values }}
{{- /* Helm drops a key that has no entries, as when the last one is commented out. */}}
{{- $env := .env | default dict }}

{{- if contains "." (include "agent.name" $) }}
  {{- $problems = append $problems "The release's name is also its Service's, which cannot have a dot. Choose another, or set fullnameOverride." }}
{{- end }}

{{- if not .image.repository }}
  {{- $problems = append $problems "Set image.repository to your agent's image." }}
{{- else if and (or .image.tag .image.digest) (regexMatch "[:@][^/]*$" .image.repository) }}
  {{- $problems = append $problems "image.repository ends in a tag or digest, and image.tag or image.digest gives another. Keep one." }}
{{- end }}

{{- if not (or .broker.url .http.enabled) }}
  {{- $problems = append $problems "Set broker.url, or http.enabled=true for an agent that serves only HTTP." }}
{{- end }}

{{- if and .broker.password .broker.existingSecret }}
  {{- $problems = append $problems "broker.password and broker.existingSecret are both set. Keep one." }}
{{- end }}

{{- if or .autoscaling.enabled (gt (int .replicaCount) 1) }}
  {{- if and .broker.url (eq .queue.type "temporary") }}
    {{- $problems = append $problems "On temporary queues, every replica runs every request. For replicas or autoscaling, unset queue.type." }}
  {{- end }}
  {{- if not .database.existingSecret }}
    {{- $problems = append $problems "Replicas share conversations and tasks only through Postgres. For replicas or autoscaling, set database.existingSecret." }}
  {{- else if include "agent.claim" $ }}
    {{- $problems = append $problems (include "agent.moveSteps" $) }}
  {{- end }}
{{- end }}

{{- if .autoscaling.enabled }}
  {{- if not (and .broker.url .queue.name) }}
    {{- $problems = append $problems "Autoscaling watches the agent's queue. Set broker.url and queue.name. A queue that the agent has made already is named NAMESPACE/q/a2a/AGENT." }}
  {{- end }}
  {{- if not (and .autoscaling.semp.url .autoscaling.semp.existingSecret) }}
    {{- $problems = append $problems "KEDA reads the queue's length from the broker's management API. Set autoscaling.semp.url and autoscaling.semp.existingSecret." }}
  {{- end }}
  {{- if lt (int .autoscaling.minReplicas) 1 }}
    {{- $problems = append $problems "With no replica nobody publishes the agent's card, so SAM forgets the agent and sends nothing that would wake it. Set autoscaling.minReplicas to 1 or more." }}
  {{- else if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
    {{- $problems = append $problems "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
  {{- end }}
{{- end }}

{{- if and .queue.name (regexMatch "[*,]" (toString $env.AGENT_GRAPH)) }}
  {{- $problems = append $problems "queue.name is for one agent, and env.AGENT_GRAPH names several. Unset it, or install each agent as a release of its own." }}
{{- end }}

{{- if and .http.enabled (not (or .http.existingSecret .http.oidc.issuer .http.projectAuth .http.allowAnonymous)) }}
  {{- $problems = append $problems "Say who may call over HTTP: set http.existingSecret, http.oidc.issuer, http.projectAuth or http.allowAnonymous." }}
{{- end }}

{{- if ne (empty .http.oidc.issuer) (empty .http.oidc.audience) }}
  {{- $problems = append $problems "http.oidc.issuer and http.oidc.audience go together. Set both." }}
{{- end }}

{{- if and .http.oidc.allow (not .http.oidc.issuer) }}
  {{- $problems = append $problems "http.oidc.allow needs http.oidc.issuer." }}
{{- end }}

{{- $openIssuers := `^(accounts\.google\.com|container\.googleapis\.com|login\.microsoftonline\.(com|us)|login\.partner\.microsoftonline\.cn|sts\.windows\.net|.+\.ciamlogin\.com|.+\.oic\.prod-aks\.azure\.com|oidc\.eks\..+\.amazonaws\.com|kubernetes\.default\.svc.*|token\.actions\.githubusercontent\.com|gitlab\.com|app\.terraform\.io|agent\.buildkite\.com|oidc\.circleci\.com)$` }}
{{- $issuerHost := get (urlParse (.http.oidc.issuer | default "")) "hostname" | lower }}
{{- if and (regexMatch $openIssuers $issuerHost) (not (or .http.oidc.allow $env.SAM_HTTP_OIDC_ALLOW)) }}
  {{- $problems = append $problems "This issuer gives a token for any audience to whoever asks. Say who may call in http.oidc.allow, or set it to [\"*\"] if the agent's card requires scopes." }}
{{- end }}

{{- if and .ingress.enabled (not (and .http.enabled .ingress.host)) }}
  {{- $problems = append $problems "An Ingress needs http.enabled=true and ingress.host." }}
{{- end }}

{{- if and .networkPolicy.enabled (not .networkPolicy.from) (or .http.enabled .metrics.serviceMonitor.enabled) }}
  {{- $problems = append $problems "The NetworkPolicy would shut out HTTP callers and Prometheus. Name them in networkPolicy.from." }}
{{- end }}

{{- if and .metrics.prometheusRule.enabled (not .metrics.serviceMonitor.enabled) }}
  {{- $problems = append $problems "The alerts read what the ServiceMonitor collects. Set metrics.serviceMonitor.enabled=true." }}
{{- end }}

{{- with $env.SAM_ARTIFACT_DIR }}
  {{- $folder := printf "%s/" (clean (toString .)) }}
  {{- $mounted := false }}
  {{- range $.Values.extraVolumeMounts }}
    {{- $mounted = or $mounted (hasPrefix (printf "%s/" (clean .mountPath)) $folder) }}
  {{- end }}
  {{- if not $mounted }}
    {{- $problems = append $problems "Neither SAM nor another replica would see the files in env.SAM_ARTIFACT_DIR. Mount SAM's volume there, with extraVolumes and extraVolumeMounts." }}
  {{- end }}
{{- end }}

{{- /* Set by name, these variables would contradict the values, or get past the checks above. */}}
{{- $owners := dict
  "AGENT_STATE_DIR" "persistence"
  "NAMESPACE" "sam.namespace"
  "SAM_DATABASE_URL" "database.existingSecret"
  "SAM_HTTP_ALLOW_ANONYMOUS" "http.allowAnonymous"
  "SAM_HTTP_PORT" "service.port"
  "SAM_HTTP_TOKEN" "http.existingSecret"
  "SAM_NAMESPACE" "sam.namespace"
  "SAM_QUEUE_NAME" "queue.name"
  "SAM_QUEUE_TYPE" "queue.type"
  "SAM_SHUTDOWN_GRACE_SECONDS" "shutdownGraceSeconds"
  "SAM_TRANSPORTS" "broker.url and http.enabled"
  "SOLACE_BROKER_URL" "broker.url"
  "SOLACE_BROKER_VPN" "broker.vpn"
}}
{{- range $name := keys $env (.secretFiles | default dict) | sortAlpha }}
  {{- with get $owners (trimSuffix "_FILE" $name) }}
    {{- $problems = append $problems (printf "The chart sets %s itself. Use %s." $name .) }}
  {{- end }}
{{- end }}

{{- range $name, $_ := include "agent.secretFiles" $ | fromJson }}
  {{- if get $env (trimSuffix "_FILE" $name) }}
    {{- $problems = append $problems (printf "env.%s is set, and a Secret gives it too. Keep one." (trimSuffix "_FILE" $name)) }}
  {{- end }}
{{- end }}

{{- end }}
{{- if $problems }}
  {{- fail (printf "\n- %s" (join "\n- " $problems)) }}
{{- end }}
