{{- with .Values.metrics.prometheusRule }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "agent.metadata" (list $ .) | nindent 2 }}
spec:
  groups:
    - name: {{ include "agent.name" $ | quote }}
      rules:
        {{- range (tpl ($.Files.Get "files/alerts.yaml") $ | fromYaml).rules }}
        {{- if not (has .alert $.Values.metrics.prometheusRule.disabled) }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
        {{- end }}
{{- end }}
{{- end }}
