global:
  scrape_interval: 2s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: repertory
    # Prometheus notices when this file changes.
    file_sd_configs:
      - files: [targets.yml]
    # Another program may have one of those ports.
    metric_relabel_configs:
      - {source_labels: [__name__], regex: "repertory_.*", action: keep}
