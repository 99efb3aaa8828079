{{- $metrics := .Values.metrics | default dict -}}
{{/* With --reuse-values, those of an older release lack the newer keys. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  clusterIP: None
  selector: {{- include "elasticjob.selector" . | nindent 4 }}
  ports:
  - {name: metrics, port: 8080, targetPort: health}
{{- if ($metrics.serviceMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
    {{- with $metrics.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  endpoints:
  - port: metrics
    interval: {{ $metrics.serviceMonitor.interval | default "30s" }}
    honorLabels: true # namespace is the job's, not the operator's
{{- end }}
{{- if ($metrics.rules).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
    {{- with $metrics.rules.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ .Release.Namespace }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if ($metrics.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
    {{- with $metrics.dashboard.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  namespace: {{ .Release.Namespace }}
data:
  elasticjob.json: {{ .Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}
