apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "elasticjob.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas | default 2 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "elasticjob.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "elasticjob.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{- toYaml .Values.podAnnotations | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      terminationGracePeriodSeconds: 10
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "affinity" "tolerations" }}
      {{- with index $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "elasticjob.selector" . | nindent 12 }}
      initContainers:
      # The key is made in the cluster, so that no rendered manifest holds one and a reinstall finds the old one.
      - name: create-key
        {{- include "elasticjob.container" . | nindent 8 }}
        args: [--own-namespace={{ .Release.Namespace }}, --create-key={{ .Release.Name }}-key]
      containers:
      - name: operator
        {{- include "elasticjob.container" . | nindent 8 }}
        args:
        - --own-namespace={{ .Release.Namespace }}
        - --health-port=8080
        - --lease={{ .Release.Name }}-operator
        - --identity=$(POD_NAME)
        - --log-level={{ .Values.logLevel }}
        - --log-format={{ .Values.logFormat | default "text" }}
        {{- range .Values.watchNamespaces }}
        - --watch-namespace={{ . }}
        {{- end }}
        {{- if (.Values.torchElastic).enabled }}
        - --torchelastic
        {{- end }}
        {{- if not .Values.networkPolicy.enabled }}
        - --no-network-policy
        {{- end }}
        {{- range .Values.networkPolicy.nodeCIDRs }}
        - --node-cidr={{ . }}
        {{- end }}
        env:
        - name: POD_NAME
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        - name: ELASTICJOB_KEY
          valueFrom:
            secretKeyRef: {name: {{ .Release.Name }}-key, key: key}
        ports:
        - {name: health, containerPort: 8080}
        startupProbe:
          httpGet: {path: /healthz, port: health}
          periodSeconds: 1
          failureThreshold: 120
        readinessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
        livenessProbe:
          httpGet: {path: /healthz, port: health}
          timeoutSeconds: 5
