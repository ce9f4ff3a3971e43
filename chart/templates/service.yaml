apiVersion: v1
kind: Service
metadata:
  {{- include "agent.metadata" (list . .Values.service) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "agent.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
