{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "agent.metadata" (list $) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "agent.selector" $ | nindent 6 }}
  policyTypes: [Ingress{{ if .egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would admit everyone. */}}
  {{- with .from }}
  ingress:
    - ports: [{ port: http }]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- with .egress }}
  egress:
    # DNS. A policy sees the port of the server's pod, which on OpenShift is 5353.
    - ports:
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
        - { port: 5353, protocol: UDP }
        - { port: 5353, protocol: TCP }
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
