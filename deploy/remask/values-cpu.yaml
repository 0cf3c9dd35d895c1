# The default model, on a cluster without GPUs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
triton:
  gpus: 0
  maxSurge: 1
  resources:
    requests: {cpu: "2", memory: 3Gi}
    limits: {cpu: "2", memory: 4Gi}
cache:
  size: 5Gi
autoscaling:
  running: 6
