{{- $this := list . "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "remask.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "remask.labels" $this | nindent 8 }}
    spec:
      {{- include "remask.pod" . | nindent 6 }}
      containers:
        - name: gateway
          image: {{ include "remask.image" . }}
          args:
            - gateway
            - "{{ .Values.model }}={{ include "remask.name" (list . "triton") }}:8001"
            - --host=0.0.0.0
            - --drain-timeout={{ .Values.drainSeconds }}
            {{- range .Values.gateway.corsOrigins }}
            - "--cors-origin={{ . }}"
            {{- end }}
            {{- range .Values.gateway.flags }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.apiKeysSecret }}
          env:
            - name: REMASK_API_KEYS
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: REMASK_API_KEYS}}
            - name: REMASK_METRICS_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: REMASK_METRICS_KEY
                  optional: {{ not $.Values.monitoring.enabled }}
          {{- end }}
          ports:
            - {name: api, containerPort: 8080}
          resources: {{ toJson .Values.gateway.resources }}
          # These ask nothing of Triton. While that is away, clients should get our 503.
          startupProbe:
            httpGet: {path: /health/live, port: api}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health/live, port: api}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: api}
            timeoutSeconds: 10
            failureThreshold: 6
          {{- include "remask.container" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "remask.labels" $this | nindent 4 }}
  ports:
    - {name: api, port: 8080}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "remask.metadata" $this | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ required "Set ingress.host" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "remask.name" $this }}, port: {name: api}}
{{- end }}
{{- end }}
