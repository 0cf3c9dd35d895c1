{{- range $component := list "triton" "gateway" }}
{{- $this := list $ $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "remask.labels" $this | nindent 6 }}
{{- end }}
{{- with .Values.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "remask.metadata" (list $ "triton") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "remask.name" (list $ "triton") }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: remask_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote .waiting }}}
    - type: Pods
      pods:
        metric: {name: remask_requests_running}
        target: {type: AverageValue, averageValue: {{ quote .running }}}
  # A pod takes minutes to be of use, so they come and go one at a time.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
