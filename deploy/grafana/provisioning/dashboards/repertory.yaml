apiVersion: 1
providers:
  - name: repertory
    type: file
    options: {path: /var/lib/grafana/dashboards}
