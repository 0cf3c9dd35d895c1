# The H100 stack: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  triton:
    build: {target: gpu}
    image: remask-triton-gpu
    command: >-
      serve ${REMASK_MODEL:-nvidia/Nemotron-Labs-Diffusion-8B}
      --no-gateway --host=0.0.0.0 --metrics-host=0.0.0.0 --check-host --device=cuda ${REMASK_FLAGS:-}
    shm_size: 8gb  # NCCL's buffers, for up to 8 GPUs. Only what is used takes memory
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  gateway:
    command: >-
      gateway ${REMASK_MODEL:-nvidia/Nemotron-Labs-Diffusion-8B}=triton:8001
      --host=0.0.0.0 --check-host ${REMASK_GATEWAY_FLAGS:-}
