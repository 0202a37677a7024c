# The rules assume no job name, and keep deployments apart by `namespace` and `job`.
groups:
  - name: spectre-serving
    rules:
      - alert: SpectreGatewayDown
        expr: up == 0 and on (job, instance) last_over_time(spectre_config_valid[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} does not answer Prometheus.

      - alert: SpectreAbsent
        expr: absent(spectre_config_valid)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus scrapes no gateway, so the other alerts are blind.

      - alert: SpectreModelDown
        # A model that has left the config stays in the metrics, with no replicas.
        expr: |
          max by (namespace, job, model) (spectre_replicas_healthy) == 0
          and max by (namespace, job, model) (spectre_replicas) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway has a healthy replica of {{ $labels.model }}.

      - alert: SpectreRequestsFailing
        # Without a router's polls, which can outnumber the clients' requests.
        expr: |
          sum by (namespace, job, model) (
            rate(spectre_requests_total{status=~"5..|429", route!~"/metrics|/health|/ready"}[5m])
            or rate(spectre_answers_cut_total[5m])
          )
          / sum by (namespace, job, model) (rate(spectre_requests_total{route!~"/metrics|/health|/ready"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the requests for {{ or $labels.model "no model" }}
            fail, are turned away or are cut.

      - alert: SpectreConfigRefused
        expr: count by (namespace, job) (spectre_config_valid == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            The config is refused. The old one serves on, but a gateway that restarts may not
            come up. `config.error` in /spectre/status says why.

  - name: spectre-speculation
    rules:
      - alert: SpectreNotDrafting
        expr: count by (namespace, job, model) (spectre_drafting == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.model }} is configured for drafts, but {{ $value }} of its gateways cannot
            feed every replica. Answers are only slower. The page at /spectre/ says why.

      - alert: SpectreDraftsSlower
        # Needs both arms, so `speculate` below 100%, and streams that report their usage.
        # A target's own drafter runs in both arms, so this compares with that drafter alone.
        expr: |
          sum by (namespace, job, model) (rate(spectre_time_per_output_token_seconds_sum{arm="drafts"}[30m]))
          / sum by (namespace, job, model) (rate(spectre_time_per_output_token_seconds_count{arm="drafts"}[30m]))
          / (
            sum by (namespace, job, model) (rate(spectre_time_per_output_token_seconds_sum{arm="plain"}[30m]))
            / sum by (namespace, job, model) (rate(spectre_time_per_output_token_seconds_count{arm="plain"}[30m]))
          )
          > 1.1
          and min by (namespace, job, model) (
            sum by (namespace, job, model, arm) (increase(spectre_time_per_output_token_seconds_count[30m]))
          ) > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            A token of {{ $labels.model }} takes {{ $value | printf "%.2f" }} times as long with
            the gateway's drafts as without. `speculate: 0` stops them.

      - alert: SpectreDraftCallsFailing
        expr: |
          sum by (namespace, job, source) (rate(spectre_draft_calls_total{outcome=~"failed|rejected"}[10m]))
          / sum by (namespace, job, source) (rate(spectre_draft_calls_total{outcome=~"ok|failed|rejected"}[10m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the draft calls to {{ $labels.source }} fail."

      - alert: SpectreTailSlowed
        # 0.1 is the default `max_slowdown`. Under a minute of native requests says too little.
        expr: |
          sum by (namespace, job, source) (increase(spectre_tail_delay_seconds_total[15m]))
          / (sum by (namespace, job, source) (increase(spectre_tail_native_seconds_total[15m])) > 60)
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Drafts slow the users of {{ $labels.source }} by {{ $value | humanizePercentage }}.
            `lend: off` stops them.
