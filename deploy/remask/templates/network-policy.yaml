{{- if .Values.networkPolicy.enabled }}
{{- $this := list . "triton" }}
# Triton asks for no key, so only the gateway may reach it.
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
