# docs/deploy.md says what to do for each.
groups:
  - name: remask
    rules:
      - alert: RemaskDown
        expr: absent(remask_model_info)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No Triton is serving a model.}
      - alert: RemaskRestarting
        expr: changes(remask_start_time_seconds[30m]) >= 2
        labels: {severity: warning}
        annotations: {summary: Triton has been restarted twice in half an hour.}
      - alert: RemaskErrors
        expr: >-
          sum by (namespace) (rate(remask_requests_total{code="internal"}[5m]))
          / sum by (namespace) (rate(remask_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail inside the model.}
      - alert: RemaskUnreachable
        expr: sum by (namespace) (rate(remask_gateway_responses_total{status="503"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: The gateway can't reach Triton.}
      - alert: RemaskOverloaded
        expr: >-
          sum by (namespace) (rate(remask_requests_total{code="overloaded"}[5m]))
          / sum by (namespace) (rate(remask_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 5% of requests find a queue full.}
      - alert: RemaskSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (namespace, le) (rate(remask_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in 20 waits over 5 s for its first token.}
