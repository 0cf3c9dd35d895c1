global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: remask-triton
    static_configs: [{targets: ["triton:8002"]}]
  - job_name: remask-gateway
    params: {only: [gateway]}  # or Triton's series would be counted twice
    authorization: {credentials_file: metrics-key}
    static_configs: [{targets: ["gateway:8080"]}]
