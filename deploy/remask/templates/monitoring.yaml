{{- if .Values.monitoring.enabled }}
{{- $this := list . "monitoring" }}
{{- $labels := merge (include "remask.labels" $this | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "remask.name" $this }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: remask
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - {port: metrics, interval: 15s}
    # Each gateway would otherwise repeat the series of every Triton.
    - port: api
      interval: 15s
      params: {only: [gateway]}
      {{- with .Values.apiKeysSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: REMASK_METRICS_KEY}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "remask.name" $this }}
  labels: {{ toJson $labels }}
{{- /* Or another release that is up would hide this one's outage. */}}
{{- $own := printf "absent(remask_model_info{namespace=%q,service=%q})" .Release.Namespace (include "remask.name" (list . "triton")) }}
spec: {{- .Files.Get "files/alerts.yml" | replace "absent(remask_model_info)" $own | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "remask.name" $this }}
  labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}
data:
  remask.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
