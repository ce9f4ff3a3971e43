{{- define "agent.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end }}

{{- define "agent.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ include "agent.name" . | quote }}
{{- end }}

{{- define "agent.labels" -}}
{{ include "agent.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root context, and optionally the values that hold more labels and annotations. */}}
{{- define "agent.metadata" -}}
{{- $root := first . }}
{{- $more := first (rest .) | default dict -}}
name: {{ include "agent.name" $root | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "agent.labels" $root | fromYaml | merge (deepCopy ($more.labels | default dict)) | toYaml | nindent 2 }}
{{- with $more.annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "agent.image" -}}
{{- with .Values.image }}
{{- .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* The defaults are here too, because `helm upgrade --reuse-values` does not read values.yaml. */}}
{{- define "agent.persistence" -}}
{{ mergeOverwrite (dict "enabled" true "size" "8Gi") (.Values.persistence | default dict) | toYaml }}
{{- end }}

{{/* The ConfigMap that exists for as long as the conversations may be only on the claim. */}}
{{- define "agent.marker" -}}
{{ include "agent.name" . }}-on-volume
{{- end }}

{{/*
The name of the claim that the pod mounts, or empty. With a database, the pod needs it only to move
the conversations. `helm template` cannot look up the marker, so there a value has to say so.
*/}}
{{- define "agent.claim" -}}
{{- $persistence := include "agent.persistence" . | fromYaml }}
{{- $mounts := $persistence.enabled }}
{{- if .Values.database.existingSecret }}
  {{- $mounts = or $persistence.moveToDatabase (lookup "v1" "ConfigMap" .Release.Namespace (include "agent.marker" .)) }}
{{- end }}
{{- if $mounts }}{{ $persistence.existingClaim | default (printf "%s-state" (include "agent.name" .)) }}{{ end }}
{{- end }}

{{- define "agent.moveSteps" -}}
{{- $kubectl := printf "kubectl --namespace %s" .Release.Namespace -}}
The agent's conversations are on its volume, and one pod must move them to the database before replicas start.
  1. Upgrade with the database, replicaCount=1 and no autoscaling. With `helm template` or Argo CD, also set persistence.moveToDatabase=true, and prune.
  2. {{ $kubectl }} rollout status deployment/{{ include "agent.name" . }} && {{ $kubectl }} delete configmap {{ include "agent.marker" . }}
  3. Upgrade with the replicas that you want, and without persistence.moveToDatabase.
  To leave the conversations behind instead, only delete that ConfigMap.
{{- end }}

{{/* "true" if pods can run side by side as one agent, and empty otherwise. */}}
{{- define "agent.replicated" -}}
{{- $temporary := and .Values.broker.url (eq .Values.queue.type "temporary") }}
{{- if and .Values.database.existingSecret (not $temporary) (not (include "agent.claim" .)) }}true{{ end }}
{{- end }}

{{/* Replicas insist on the durable queue, where a single pod may fall back to a temporary one. */}}
{{- define "agent.queueType" -}}
{{ .Values.queue.type | default (and (include "agent.replicated" .) "shared") }}
{{- end }}

{{/*
Replicas have a Deployment of their own. Were it the single pod's, a switch would roll from one to
the other, and Kubernetes would first scale the single pod up to the new count.
*/}}
{{- define "agent.deploymentName" -}}
{{ include "agent.name" . }}{{ if include "agent.replicated" . }}-replicas{{ end }}
{{- end }}

{{- define "agent.serviceAccountName" -}}
{{ .Values.serviceAccount.name | default (.Values.serviceAccount.create | ternary (include "agent.name" .) "default") }}
{{- end }}

{{/* For each variable that names a file, the name and the key of its Secret. */}}
{{- define "agent.secretFiles" -}}
{{- $files := deepCopy (.Values.secretFiles | default dict) }}
{{- with .Values.broker }}
  {{- if .existingSecret }}
    {{- $_ := set $files "SOLACE_BROKER_PASSWORD_FILE" (dict "name" .existingSecret "key" .passwordKey) }}
  {{- else if .password }}
    {{- $_ := set $files "SOLACE_BROKER_PASSWORD_FILE" (dict "name" (printf "%s-broker-password" (include "agent.name" $)) "key" "password") }}
  {{- end }}
{{- end }}
{{- with .Values.database.existingSecret }}
  {{- $_ := set $files "SAM_DATABASE_URL_FILE" (dict "name" . "key" $.Values.database.urlKey) }}
{{- end }}
{{- with .Values.http.existingSecret }}
  {{- $_ := set $files "SAM_HTTP_TOKEN_FILE" (dict "name" . "key" $.Values.http.tokenKey) }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{/* The container's variables, as a JSON object. */}}
{{- define "agent.env" -}}
{{- $env := dict
  "AGENT_STATE_DIR" "/var/lib/agent"
  "LOG_FORMAT" "json"
  "SAM_HTTP_HOST" "0.0.0.0"
  "SAM_HTTP_PORT" 10000
  "SAM_NAMESPACE" .Values.sam.namespace
  "SAM_SHUTDOWN_GRACE_SECONDS" .Values.shutdownGraceSeconds
  "SAM_STARTUP_WAIT_SECONDS" .Values.startupWaitSeconds
  "SAM_TRANSPORTS" (list (and .Values.broker.url "solace") (and .Values.http.enabled "http") | compact | join ",")
}}
{{- $optional := dict
  "SAM_HTTP_ALLOW_ANONYMOUS" .Values.http.allowAnonymous
  "SAM_HTTP_OIDC_ALLOW" (join "," .Values.http.oidc.allow)
  "SAM_HTTP_OIDC_AUDIENCE" .Values.http.oidc.audience
  "SAM_HTTP_OIDC_ISSUER" .Values.http.oidc.issuer
  "SAM_QUEUE_NAME" .Values.queue.name
  "SAM_QUEUE_TYPE" (include "agent.queueType" .)
  "SOLACE_BROKER_TRUST_STORE_DIR" (and .Values.broker.trustStoreConfigMap "/run/trust-store")
  "SOLACE_BROKER_URL" .Values.broker.url
  "SOLACE_BROKER_USERNAME" .Values.broker.username
  "SOLACE_BROKER_VPN" .Values.broker.vpn
}}
{{- range $name, $value := $optional }}
  {{- if $value }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- range $name, $_ := include "agent.secretFiles" . | fromJson }}
  {{- $_ := set $env $name (printf "/run/secrets/agent/%s" $name) }}
  {{- /* The agent refuses both twins at once, and envFrom may name the same Secret. */}}
  {{- $_ := set $env (trimSuffix "_FILE" $name) "" }}
{{- end }}
{{- range $name, $value := .Values.env }}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- toJson $env }}
{{- end }}
