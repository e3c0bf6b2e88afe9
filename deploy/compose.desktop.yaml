# docker compose -f deploy/compose.desktop.yaml up, then open http://localhost:3000
#
# For Docker Desktop, whose containers cannot use the host's network by default.
services:
  prometheus:
    extends: {file: compose.yaml, service: prometheus}
    network_mode: bridge
    # Grafana's, which shares this container's network.
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./prometheus/targets-desktop.yml:/etc/prometheus/targets.yml:ro
  grafana:
    extends: {file: compose.yaml, service: grafana}
    network_mode: service:prometheus
    environment:
      GF_SERVER_HTTP_ADDR: 0.0.0.0
volumes:
  prometheus:
