{{- if and .Values.podDisruptionBudget.enabled (include "agent.replicated" .) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "agent.metadata" (list .) | nindent 2 }}
spec:
  # minAvailable would let a lone replica block a node's drain for ever.
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "agent.selector" . | nindent 6 }}
{{- end }}
