{{/* Each of these takes a list: the root, and "triton" or "gateway". */}}

{{- define "remask.name" -}}
{{ (first .).Release.Name | trunc 45 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "remask.labels" -}}
app.kubernetes.io/name: remask
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "remask.metadata" -}}
name: {{ include "remask.name" . }}
labels: {{- include "remask.labels" . | nindent 2 }}
{{- end }}

{{/* These take the root. */}}

{{- define "remask.image" -}}
{{ required "Set image.registry to where `make image` pushed" .Values.image.registry }}/remask:
{{- .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "remask.pod" -}}
automountServiceAccountToken: false
# A Service's variables could be taken for our own, which also start with REMASK_.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "remask.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
# Callers notice that the pod is leaving. SIGTERM then has Remask drain, before it stops Triton.
lifecycle:
  preStop:
    exec: {command: [sleep, "10"]}
{{- end }}
