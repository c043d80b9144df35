apiVersion: 1
providers:
  - name: motet
    type: file
    options: {path: /etc/grafana/dashboards}
