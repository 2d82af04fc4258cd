# A router, two CPU workers, Prometheus and Grafana on one host. From the repository's root:
#   ./dev package && docker compose -f deploy/compose.yaml up --build
# The API is on port 8000 and the dashboards on 3000, for this host only, since neither has a key.
name: baton

x-baton: &baton
  image: baton:0.1.0
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  # Longer than --drain-timeout.
  stop_grace_period: 135s
  healthcheck:
    # The image has no curl.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/8000 && printf 'GET /ready HTTP/1.0\r\n\r\n' >&3 && grep -q '^HTTP/1.. 200' <&3
    interval: 10s
    start_period: 30m

x-worker: &worker
  <<: *baton
  command: [worker, --port=8000, --drain-timeout=120]
  environment:
    BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
    # Each worker would otherwise take every core.
    BATON_THREADS: ${BATON_THREADS:-2}
    HF_TOKEN:
  volumes: [models:/cache]
  tmpfs: [/tmp]
  shm_size: 1gb

services:
  router:
    <<: *baton
    build: {context: ../build/package, dockerfile: ../../deploy/Dockerfile}
    command: [router, --worker=worker-1:50051, --worker=worker-2:50051, --drain-timeout=120]
    ports: [127.0.0.1:8000:8000, 127.0.0.1:50051:50051]
    # So that it is stopped first, and its streams can finish.
    depends_on: [worker-1, worker-2]
  worker-1: *worker
  worker-2: *worker

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: [./prometheus:/etc/prometheus:ro, metrics:/prometheus]
    ports: [127.0.0.1:9090:9090]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/service.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: [127.0.0.1:3000:3000]

volumes:
  models:
  metrics:
