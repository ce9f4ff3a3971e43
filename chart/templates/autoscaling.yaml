{{- with .Values.autoscaling }}
{{- if .enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "agent.metadata" (list $) | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "agent.deploymentName" $ | quote }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  {{- with .behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: solace-event-queue
      metadata:
        solaceSempBaseURL: {{ trimSuffix "/" .semp.url | quote }}
        messageVpn: {{ quote $.Values.broker.vpn }}
        queueName: {{ quote $.Values.queue.name }}
        messageCountTarget: {{ int .targetMessageCount | quote }}
      authenticationRef:
        name: {{ include "agent.name" $ | quote }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "agent.metadata" (list $) | nindent 2 }}
spec:
  secretTargetRef:
    - { parameter: username, name: {{ quote .semp.existingSecret }}, key: {{ quote .semp.usernameKey }} }
    - { parameter: password, name: {{ quote .semp.existingSecret }}, key: {{ quote .semp.passwordKey }} }
{{- end }}
{{- end }}
