# For `promtool test rules`. Each alert has series that fire it and near misses that must not.
rule_files: [../../configs/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: only gateways count as down
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="dead"}', values: 1x2 0x20}
      - {series: 'spectre_config_valid{job="j", instance="dead"}', values: 1x2 stale}
      - {series: 'up{job="j", instance="alive"}', values: 1x23}
      - {series: 'spectre_config_valid{job="j", instance="alive"}', values: 1x23}
      - {series: 'up{job="other", instance="database"}', values: 0x23}
    alert_rule_test:
      - {eval_time: 4m, alertname: SpectreGatewayDown}
      - {eval_time: 20m, alertname: SpectreAbsent}
      - eval_time: 20m
        alertname: SpectreGatewayDown
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: dead}
            exp_annotations: {summary: The gateway at dead does not answer Prometheus.}

  - name: every gateway is gone
    interval: 1m
    input_series:
      - {series: spectre_config_valid, values: 1x2 stale}
    alert_rule_test:
      - eval_time: 10m
        alertname: SpectreAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus scrapes no gateway, so the other alerts are blind.

  - name: a model is down when no gateway reaches it, but not once it is removed
    interval: 1m
    input_series:
      - {series: 'spectre_replicas{model="down"}', values: 2x10}
      - {series: 'spectre_replicas_healthy{model="down"}', values: 0x10}
      - {series: 'spectre_replicas{model="removed"}', values: 0x10}
      - {series: 'spectre_replicas_healthy{model="removed"}', values: 0x10}
      - {series: 'spectre_replicas{model="partly", instance="a"}', values: 1x10}
      - {series: 'spectre_replicas_healthy{model="partly", instance="a"}', values: 0x10}
      - {series: 'spectre_replicas_healthy{model="partly", instance="b"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: SpectreModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: down}
            exp_annotations: {summary: No gateway has a healthy replica of down.}

  - name: errors, refusals and cuts add up, and the clients' own mistakes and a router's polls do not count
    interval: 1m
    input_series:
      - {series: 'spectre_requests_total{model="big", status="200"}', values: 0+96x20}
      - {series: 'spectre_requests_total{model="big", status="503"}', values: 0+2x20}
      - {series: 'spectre_requests_total{model="big", status="429"}', values: 0+2x20}
      - {series: 'spectre_requests_total{model="big", status="200", route="/metrics"}', values: 0+1200x20}
      - {series: 'spectre_requests_total{model="small", status="503", route="/health"}', values: 0+30x20}
      - {series: 'spectre_answers_cut_total{model="big"}', values: 0+2x20}
      - {series: 'spectre_requests_total{model="small", status="400"}', values: 0+96x20}
      - {series: 'spectre_requests_total{model="small", status="502"}', values: 0+4x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: SpectreRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: big}
            exp_annotations:
              summary: 6% of the requests for big fail, are turned away or are cut.

  - name: a refused config
    interval: 1m
    input_series:
      - {series: 'spectre_config_valid{job="bad"}', values: 0x5}
      - {series: 'spectre_config_valid{job="good"}', values: 1x5}
    alert_rule_test:
      - eval_time: 5m
        alertname: SpectreConfigRefused
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: >-
                The config is refused. The old one serves on, but a gateway that restarts may not
                come up. `config.error` in /spectre/status says why.

  - name: configured but not drafting, though not for a restart or once paused
    interval: 1m
    input_series:
      - {series: 'spectre_drafting{model="big", instance="a"}', values: 0x20}
      - {series: 'spectre_drafting{model="big", instance="b"}', values: 1x20}
      - {series: 'spectre_drafting{model="restarted"}', values: 1x11 0x8}
      - {series: 'spectre_drafting{model="paused"}', values: 0x17 NaN NaN NaN}
    alert_rule_test:
      - {eval_time: 9m, alertname: SpectreNotDrafting}
      - eval_time: 20m
        alertname: SpectreNotDrafting
        exp_alerts:
          - exp_labels: {severity: warning, model: big}
            exp_annotations:
              summary: >-
                big is configured for drafts, but 1 of its gateways cannot feed every replica.
                Answers are only slower. The page at /spectre/ says why.

  - name: drafts slow a model down, on enough requests of both arms
    interval: 1m
    input_series:
      - {series: 'spectre_time_per_output_token_seconds_sum{model="slow", arm="drafts"}', values: 0+3x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="slow", arm="drafts"}', values: 0+100x60}
      - {series: 'spectre_time_per_output_token_seconds_sum{model="slow", arm="plain"}', values: 0+1x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="slow", arm="plain"}', values: 0+50x60}
      - {series: 'spectre_time_per_output_token_seconds_sum{model="fast", arm="drafts"}', values: 0+3x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="fast", arm="drafts"}', values: 0+300x60}
      - {series: 'spectre_time_per_output_token_seconds_sum{model="fast", arm="plain"}', values: 0+1x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="fast", arm="plain"}', values: 0+50x60}
      - {series: 'spectre_time_per_output_token_seconds_sum{model="few", arm="drafts"}', values: 0+3x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="few", arm="drafts"}', values: 0+100x60}
      - {series: 'spectre_time_per_output_token_seconds_sum{model="few", arm="plain"}', values: 0+0.02x60}
      - {series: 'spectre_time_per_output_token_seconds_count{model="few", arm="plain"}', values: 0+1x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: SpectreDraftsSlower
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: >-
                A token of slow takes 1.50 times as long with the gateway's drafts as without.
                `speculate: 0` stops them.

  - name: draft calls fail, where cancelled ones are no fault
    interval: 1m
    input_series:
      - {series: 'spectre_draft_calls_total{source="small", outcome="ok"}', values: 0+80x30}
      - {series: 'spectre_draft_calls_total{source="small", outcome="failed"}', values: 0+10x30}
      - {series: 'spectre_draft_calls_total{source="small", outcome="rejected"}', values: 0+10x30}
      - {series: 'spectre_draft_calls_total{source="mini", outcome="ok"}', values: 0+50x30}
      - {series: 'spectre_draft_calls_total{source="mini", outcome="cancelled"}', values: 0+50x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: SpectreDraftCallsFailing
        exp_alerts:
          - exp_labels: {severity: warning, source: small}
            exp_annotations: {summary: 20% of the draft calls to small fail.}

  - name: a tail is slowed beyond the budget, unless it has hardly any users
    interval: 1m
    input_series:
      - {series: 'spectre_tail_native_seconds_total{source="small"}', values: 0+40x40}
      - {series: 'spectre_tail_delay_seconds_total{source="small"}', values: 0+10x40}
      - {series: 'spectre_tail_native_seconds_total{source="within"}', values: 0+40x40}
      - {series: 'spectre_tail_delay_seconds_total{source="within"}', values: 0+3x40}
      - {series: 'spectre_tail_native_seconds_total{source="quiet"}', values: 0+2x40}
      - {series: 'spectre_tail_delay_seconds_total{source="quiet"}', values: 0+1x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: SpectreTailSlowed
        exp_alerts:
          - exp_labels: {severity: warning, source: small}
            exp_annotations:
              summary: "Drafts slow the users of small by 25%. `lend: off` stops them."
