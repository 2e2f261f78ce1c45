# Scrapes a server that was started with --metrics. The dashboard and the alerts look for this job's name.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: manyslot
    authorization:  # leave it out if the server has no keys
      credentials_file: manyslot.key
    static_configs:
      - targets: ["127.0.0.1:8080"]
