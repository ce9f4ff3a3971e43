{{- $persistence := include "agent.persistence" . | fromYaml }}
{{- /* Neither an uninstall nor an upgrade that stops using the claim may delete these. */}}
{{- $keep := dict
  "helm.sh/resource-policy" "keep"
  "argocd.argoproj.io/sync-options" "Prune=false,Delete=false"
}}
{{- $metadata := include "agent.metadata" (list . (dict "annotations" $keep)) | fromYaml }}
{{- with include "agent.claim" . }}

{{- if not $persistence.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- set $metadata "name" . | toYaml | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $persistence.size }}
{{- end }}

{{- if not $.Values.database.existingSecret }}
---
# Marks that the conversations are on the claim. While it exists, no pod starts without the claim.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- set $metadata "name" (include "agent.marker" $) | toYaml | nindent 2 }}
data:
  steps: {{ include "agent.moveSteps" $ | quote }}
{{- end }}

{{- end }}
