global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - rules/alerts.yaml
scrape_configs:
  - job_name: spectre
    metrics_path: /spectre/metrics
    static_configs:
      - targets: ["gateway:8000"]
