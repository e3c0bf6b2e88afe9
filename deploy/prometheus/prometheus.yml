global:
  scrape_interval: 2s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: repertory
    # Prometheus notices when this file changes.
    file_sd_configs:
      - files: [targets.yml]
