{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "agent.metadata" (list $ .) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecretName }}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ quote .path }}
            pathType: {{ .pathType }}
            backend:
              service:
                name: {{ include "agent.name" $ | quote }}
                port: { name: http }
          {{- end }}
{{- end }}
{{- end }}
