apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # so that a broken operator never blocks a drain
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
