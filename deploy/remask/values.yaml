image:
  # Where `make image REGISTRY=...` pushed to. Required.
  registry: ""
  # Default: the chart's appVersion. NVIDIA's image has this tag with -gpu added.
  tag: ""
  pullSecrets: []

# A hub id. Clients may also call it `remask`.
model: nvidia/Nemotron-Labs-Diffusion-8B
# A Secret with the key HF_TOKEN, for a gated model.
hubTokenSecret: ""
# A Secret with the key REMASK_API_KEYS, parted by commas. Without it no key is asked for.
# With monitoring.enabled, it also needs REMASK_METRICS_KEY, which Prometheus sends.
apiKeysSecret: ""

triton:
  replicas: 1
  # For each pod. With 0, the CPU image is used.
  gpus: 1
  # The GPUs that one copy of the model is split over. `gpus` must be a multiple of it.
  tensorParallelSize: 1
  # More flags for `remask serve`, such as --max-context=32768 or --revision=COMMIT.
  flags: []
  resources:
    requests: {cpu: "4", memory: 32Gi}
  # With 0, an update needs no spare GPU, and a lone replica is away for one start.
  # With 1, the new pod is ready before an old one leaves.
  maxSurge: 0
  # The time for a first start: download, export and build.
  startMinutes: 60
  # Set it to nvidia where NVIDIA's container runtime is not the nodes' default, as on k3s.
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  # A Service for Triton's own gRPC and HTTP clients. It asks for the gateway's keys.
  direct:
    enabled: false
    # NetworkPolicy peers. By default, every pod of this namespace.
    from: [{podSelector: {}}]

gateway:
  replicas: 2
  corsOrigins: []
  # More flags for `remask gateway`, such as --temp=0.2 or --otlp-traces-endpoint=URL.
  flags: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# The time that requests in flight get when a pod stops.
drainSeconds: 60

# Checkpoints, bundles and engines. The first pod fills it, and the others wait for that.
cache:
  # Allow 5 GB for each billion parameters: 100Gi is enough up to 20B.
  size: 100Gi
  storageClass: ""
  # With ReadWriteOnce, all Triton pods are kept on one node.
  accessMode: ReadWriteOnce
  existingClaim: ""

# Needs prometheus-adapter, or another provider of the custom metrics API.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Averages for a pod. The first adds pods, and the second keeps them while they are busy.
  waiting: 2
  running: 24

networkPolicy:
  enabled: true
  # Who may scrape Triton's metrics port, which asks for no key.
  metricsFrom:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# A ServiceMonitor and a PrometheusRule for the Prometheus Operator, and Grafana's dashboard.
monitoring:
  enabled: false
  labels: {}
