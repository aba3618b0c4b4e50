# prometheus --config.file monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: shunter # ShunterDown looks for this name
    static_configs:
      - targets: ["127.0.0.1:9180"]
    # If the admin listener has a token:
    # authorization: { credentials_file: shunter.token }
