# The default model on a CPU. docs/deploy.md has the GPU stack, the profiles and the variables.
name: remask

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 100m}}  # Docker and Podman both take it

x-remask: &remask
  <<: *confined
  build: {context: ., dockerfile: build/Dockerfile, target: cpu}
  init: true
  stop_grace_period: 75s  # the drain takes up to 60

services:
  triton:
    <<: *remask
    command: >-
      serve ${REMASK_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      --no-gateway --host=0.0.0.0 --metrics-host=0.0.0.0 --check-host ${REMASK_FLAGS:-}
    environment:
      HF_TOKEN:
      REMASK_TENSOR_PARALLEL_SIZE:
      REMASK_API_KEY:
      REMASK_API_KEYS:
      REMASK_CORS_ORIGINS:
    ports:
      - 127.0.0.1:${REMASK_HTTP_PORT:-8000}:8000
      - 127.0.0.1:${REMASK_GRPC_PORT:-8001}:8001
    volumes:
      - data:/data
    shm_size: 1gb
    healthcheck:
      test: [CMD, python, -m, remask_client.probe, "grpc://127.0.0.1:8001"]
      interval: 10s
      timeout: 30s
      start_period: 60m  # a first start downloads, exports and builds

  gateway:
    <<: *remask
    command: >-
      gateway ${REMASK_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}=triton:8001
      --host=0.0.0.0 --check-host ${REMASK_GATEWAY_FLAGS:-}
    environment:
      REMASK_API_KEY:
      REMASK_API_KEYS:
      REMASK_CORS_ORIGINS:
      REMASK_METRICS_KEY:
    ports:
      - 127.0.0.1:${REMASK_PORT:-8080}:8080
    depends_on:
      triton: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1:8080"); c.request("GET", "/health"); exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 30s
      start_period: 30s

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/remask/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    configs:
      - {source: metrics-key, target: /etc/prometheus/metrics-key}
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    environment:  # anyone on this machine may look, and no one may change anything
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/remask.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/compose/grafana-source.yml:/etc/grafana/provisioning/datasources/remask.yml:ro
      - ./deploy/remask/files/dashboard.json:/etc/grafana/dashboards/remask.json:ro
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

  locust:
    <<: *confined
    profiles: [load]
    build: {context: ., dockerfile: build/Dockerfile, target: load}
    restart: "no"
    environment:
      LOCUST_HOST: http://gateway:8080
      LOCUST_GRPC_URL: grpc://triton:8001
      LOCUST_HTTP_URL: http://triton:8000
      REMASK_API_KEY:
    ports:
      - 127.0.0.1:8089:8089
    depends_on:
      gateway: {condition: service_healthy}

configs:
  metrics-key:  # a gateway with only one API key takes that too
    content: ${REMASK_METRICS_KEY:-${REMASK_API_KEYS:-${REMASK_API_KEY:-none}}}

volumes:
  data:
  metrics:
