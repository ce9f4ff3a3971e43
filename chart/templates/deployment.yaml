{{- $replicated := include "agent.replicated" . }}
{{- $component := $replicated | empty | ternary "single" "replica" }}
{{- $claim := include "agent.claim" . }}
{{- $secretFiles := include "agent.secretFiles" . | fromJson }}
{{- $preStop := and .Values.http.enabled .Values.preStopSeconds | default 0 | int }}
{{- $selector := set (include "agent.selector" . | fromYaml) "app.kubernetes.io/component" $component }}

{{- /* The pause, the drain, and time to hand back unfinished work. */}}
{{- $stopSeconds := add $preStop .Values.shutdownGraceSeconds 15 }}

{{- /* Istio's sidecar would end after 5 s, and cut the agent off from its broker and database. */}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) }}
{{- $proxy := get $annotations "proxy.istio.io/config" | fromYaml }}
{{- if $proxy.Error }}{{ fail "podAnnotations: proxy.istio.io/config must be a map in YAML or JSON." }}{{ end }}
{{- $proxy = merge $proxy (dict "terminationDrainDuration" (printf "%ds" $stopSeconds)) }}
{{- $_ := set $annotations "proxy.istio.io/config" (toJson $proxy) }}

{{- /* AKS gives the service account's identity only to pods that ask for it. */}}
{{- $labels := merge (dict) $selector (.Values.podLabels | default dict) }}
{{- if hasKey (.Values.serviceAccount.annotations | default dict) "azure.workload.identity/client-id" }}
  {{- $labels = merge $labels (dict "azure.workload.identity/use" "true") }}
{{- end }}

{{- /* A new volume is root's until an fsGroup opens it. OpenShift assigns one, and refuses others. */}}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- if and $claim (not (hasKey $security "fsGroup")) (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  {{- $security = merge $security (dict "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}

{{- /*
A single pod runs beside no other pod of its agent, and a replica only beside replicas. All nodes
have the same OS, so the rule holds for the whole cluster, and until a stopping pod has ended.
GKE Autopilot may admit only keys of location. A GKE cluster lies in one region, so that serves too.
*/}}
{{- $everywhere := .Capabilities.APIVersions.Has "auto.gke.io/v1" | ternary "topology.kubernetes.io/region" "kubernetes.io/os" }}
{{- $rivals := include "agent.selector" . | fromYaml }}
{{- if $replicated }}{{ $_ := set $rivals "app.kubernetes.io/component" "single" }}{{ end }}
{{- $apart := dict "topologyKey" $everywhere "labelSelector" (dict "matchLabels" $rivals) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $own := .Values.affinity | default dict }}
{{- $rules := append (dig "podAntiAffinity" $required list $own) $apart }}
{{- $affinity := mergeOverwrite (deepCopy $own) (dict "podAntiAffinity" (dict $required $rules)) -}}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "agent.deploymentName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "agent.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  strategy:
    {{- if $replicated }}
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
    {{- else }}
    type: Recreate
    {{- end }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml $labels | nindent 8 }}
      annotations:
        {{- toYaml $annotations | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: {{ $stopSeconds }}
      serviceAccountName: {{ include "agent.serviceAccountName" . | quote }}
      automountServiceAccountToken: false
      # A Service named sam-http would otherwise give the pod a variable SAM_HTTP_PORT.
      enableServiceLinks: false
      securityContext:
        {{- toYaml $security | nindent 8 }}
      affinity:
        {{- toYaml $affinity | nindent 8 }}
      {{- if and $replicated (not .Values.topologySpreadConstraints) }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- toYaml $selector | nindent 14 }}
      {{- end }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "priorityClassName" "tolerations" "topologySpreadConstraints" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and .Values.database.existingSecret (not $claim) }}
      # Fails while the conversations are still on a claim, which `helm template` cannot know.
      initContainers:
        - name: check-moved
          image: {{ include "agent.image" . | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          command: [sh, -c, 'printf %s "$STEPS"; test -z "$STEPS"']
          env:
            - name: STEPS
              valueFrom:
                configMapKeyRef: { name: {{ include "agent.marker" . | quote }}, key: steps, optional: true }
          terminationMessagePolicy: FallbackToLogsOnError
          {{- pick .Values "resources" "securityContext" | toYaml | nindent 10 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "agent.image" . | quote }}
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          env:
            {{- /* Kubernetes would expand $(NAME) in a value, and make one $ of two. */}}
            {{- range $name, $value := include "agent.env" . | fromJson }}
            - name: {{ quote $name }}
              value: {{ kindIs "string" $value | ternary $value (toRawJson $value) | replace "$" "$$" | toJson }}
            {{- end }}
          # `kubectl describe pod` then shows why the agent exited.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - name: http
              containerPort: 10000
          {{- range $key := list "envFrom" "startupProbe" "livenessProbe" "readinessProbe" "resources" "securityContext" }}
          {{- with get $.Values $key }}
          {{- dict $key . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          {{- if $preStop }}
          lifecycle:
            preStop:
              sleep: { seconds: {{ $preStop }} }
          {{- end }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: agent-state, mountPath: /var/lib/agent }
            {{- if $secretFiles }}
            # With a subPath, a changed Secret would never reach the pod.
            - { name: secrets, mountPath: /run/secrets/agent, readOnly: true }
            {{- end }}
            {{- if .Values.broker.trustStoreConfigMap }}
            - { name: trust-store, mountPath: /run/trust-store, readOnly: true }
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: { sizeLimit: {{ quote .Values.tmpSizeLimit }} }
        - name: agent-state
          {{- if $claim }}
          persistentVolumeClaim: { claimName: {{ quote $claim }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $secretFiles }}
        - name: secrets
          projected:
            sources:
              {{- range $variable, $secret := . }}
              - secret:
                  name: {{ quote $secret.name }}
                  items: [{ key: {{ quote $secret.key }}, path: {{ quote $variable }} }]
              {{- end }}
        {{- end }}
        {{- with .Values.broker.trustStoreConfigMap }}
        - name: trust-store
          configMap: { name: {{ quote . }} }
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
