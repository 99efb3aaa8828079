{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
