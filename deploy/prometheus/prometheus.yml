# For the compose file. The labels are those that the chart's ServiceMonitor gives.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: baton-router
    static_configs:
      - targets: [router:8000]
        labels: {release: compose}
  - job_name: baton-worker
    static_configs:
      - targets: [worker-1:8000, worker-2:8000]
        labels: {release: compose}
