apiVersion: 1
providers:
  - name: spectre
    type: file
    options:
      path: /etc/grafana/dashboards
