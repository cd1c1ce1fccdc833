apiVersion: 1
providers:
  - name: r2stream
    type: file
    options:
      path: /etc/grafana/dashboards
