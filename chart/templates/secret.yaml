{{- with .Values.broker.password }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "agent.name" $ }}-broker-password
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "agent.labels" $ | nindent 4 }}
data:
  password: {{ b64enc . | quote }}
{{- end }}
