{{- $this := list . "triton" }}
{{- $triton := .Values.triton }}
{{- $probe := "exec: {command: [python, -m, remask_client.probe, 'grpc://127.0.0.1:8001']}" }}
{{- if mod $triton.gpus $triton.tensorParallelSize }}
{{- fail "triton.gpus must be a multiple of triton.tensorParallelSize" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $triton.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ mul (add $triton.startMinutes 15) 60 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $triton.maxSurge }}
      maxUnavailable: {{ if $triton.maxSurge }}0{{ else }}1{{ end }}
  selector:
    matchLabels: {{- include "remask.labels" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "remask.labels" $this | nindent 8 }}
    spec:
      {{- include "remask.pod" . | nindent 6 }}
      {{- with $triton.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ toJson $triton.nodeSelector }}
      tolerations:
        {{- if $triton.gpus }}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- range $triton.tolerations }}
        - {{ toJson . }}
        {{- end }}
      {{- if eq .Values.cache.accessMode "ReadWriteOnce" }}
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "remask.labels" $this | nindent 18 }}
      {{- end }}
      containers:
        - name: triton
          image: {{ include "remask.image" . }}{{ if $triton.gpus }}-gpu{{ end }}
          args:
            - serve
            - {{ quote .Values.model }}
            - --no-gateway
            - --host=0.0.0.0
            - --metrics-host=0.0.0.0
            - --device={{ if $triton.gpus }}cuda{{ else }}cpu{{ end }}
            - --drain-timeout={{ .Values.drainSeconds }}
            - --tensor-parallel-size={{ $triton.tensorParallelSize }}
            {{- range $triton.flags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- with .Values.apiKeysSecret }}
            - name: REMASK_API_KEYS
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: REMASK_API_KEYS}}
            {{- end }}
            {{- with .Values.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          {{- $gpus := dict "limits" (dict "nvidia.com/gpu" $triton.gpus) }}
          resources: {{ merge (deepCopy $triton.resources) (ternary $gpus dict (gt (int $triton.gpus) 0)) | toJson }}
          startupProbe:
            {{ $probe }}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: {{ mul $triton.startMinutes 12 }}
          readinessProbe:
            {{ $probe }}
            periodSeconds: 10
            timeoutSeconds: 30
            failureThreshold: 2
          # Remask restarts Triton by itself, and gets five minutes for that.
          livenessProbe:
            {{ $probe }}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
          {{- include "remask.container" . | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: {{ .Values.cache.existingClaim | default (include "remask.name" $this) }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ max $triton.gpus 1 }}Gi}  # NCCL's buffers grow with the GPUs
---
# Headless, so that the gateway sees every ready pod.
apiVersion: v1
kind: Service
metadata: {{- include "remask.metadata" $this | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "remask.labels" $this | nindent 4 }}
  ports:
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
{{- if $triton.direct.enabled }}
---
apiVersion: v1
kind: Service
metadata: {{- include "remask.metadata" (list . "direct") | nindent 2 }}
spec:
  selector: {{- include "remask.labels" $this | nindent 4 }}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: grpc}
{{- end }}
{{- if not .Values.cache.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "remask.metadata" $this | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size }}}
{{- end }}
