global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: r2stream
    static_configs:
      - targets: ["monitor:8080"]
