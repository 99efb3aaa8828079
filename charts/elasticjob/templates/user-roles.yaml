{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels:
    {{- include "elasticjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
- apiGroups: [elasticjob.dev{{ if (.Values.torchElastic).enabled }}, elastic.pytorch.org{{ end }}]
  resources: [elasticjobs, elasticjobs/status, elasticjobs/scale]
  verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels:
    {{- include "elasticjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
- apiGroups: [elasticjob.dev{{ if (.Values.torchElastic).enabled }}, elastic.pytorch.org{{ end }}]
  resources: [elasticjobs, elasticjobs/scale]
  verbs: [create, update, patch, delete, deletecollection]
{{- end }}
