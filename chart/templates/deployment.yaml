{{- $replicated := include "agent.replicated" . }}
{{- $component := $replicated | empty | ternary "single" "replica" }}
{{- $claim := include "agent.claim" . }}
{{- $secretFiles := include "agent.secretFiles" . | fromJson }}
{{- $preStop := and .Values.http.enabled .Values.preStopSeconds | default 0 | int }}
{{- $selector := set (include "agent.selector" . | fromYaml) "app.kubernetes.io/component" $component }}

{{- /* A new volume is root's until an fsGroup opens it. OpenShift assigns one, and refuses others. */}}
{{- $security := deepCopy (.Values.podSecurityContext | default dict) }}
{{- if and $claim (not (hasKey $security "fsGroup")) (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  {{- $security = merge $security (dict "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}

{{- /*
A single pod runs beside no other pod of its agent, and a replica only beside replicas. All nodes
have the same OS, so the rule holds for the whole cluster, and until a stopping pod has ended.
*/}}
{{- $rivals := include "agent.selector" . | fromYaml }}
{{- if $replicated }}{{ $_ := set $rivals "app.kubernetes.io/component" "single" }}{{ end }}
{{- $apart := dict "topologyKey" "kubernetes.io/os" "labelSelector" (dict "matchLabels" $rivals) }}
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
        {{- merge (dict) $selector (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      # The pause, the drain, and time to hand back unfinished work.
      terminationGracePeriodSeconds: {{ add $preStop .Values.shutdownGraceSeconds 15 }}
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
