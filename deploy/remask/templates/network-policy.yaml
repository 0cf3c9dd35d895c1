{{- if .Values.networkPolicy.enabled }}
{{- $this := list . "triton" }}
# Only the gateway, Prometheus and the peers of triton.direct may reach Triton.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "remask.labels" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8001}]
      from:
        - podSelector:
            matchLabels: {{- include "remask.labels" (list . "gateway") | nindent 14 }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - ports: [{port: 8002}]
      from: {{ toJson . }}
    {{- end }}
    {{- if and .Values.triton.direct.enabled .Values.triton.direct.from }}
    - ports: [{port: 8000}, {port: 8001}]
      from: {{ toJson .Values.triton.direct.from }}
    {{- end }}
{{- end }}
