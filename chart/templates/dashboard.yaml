{{- with .Values.metrics.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "agent.metadata" (list $ .) | nindent 2 }}
data:
  sam-langgraph.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
