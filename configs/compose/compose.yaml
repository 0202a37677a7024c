# docker compose --profile gpu up --build      or, with no GPU, --profile cpu
# On this machine only: the gateway on port 8000, Grafana on 3000 and Prometheus on 9090.
name: spectre

x-engine: &engine
  entrypoint: [sglang, serve, --host, 0.0.0.0, --port, "30000"]
  init: true
  restart: unless-stopped
  shm_size: 8gb
  stop_grace_period: 1m
  volumes:
    - cache:/root/.cache
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - >-
        from http.client import HTTPConnection as C; c = C('127.0.0.1', 30000);
        c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)
    interval: 10s
    start_period: 30m  # the first start downloads the model

services:
  gateway:
    image: spectre-gateway
    pull_policy: build
    build: {context: ../.., target: gateway}
    restart: unless-stopped
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      # The folder, since a mounted file would miss the edits of an editor that renames.
      - ./gateway:/etc/spectre:ro
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 11m  # above shutdown.delay and shutdown.drain together
    # For the order of stopping: the engines stay until the gateway has drained.
    depends_on:
      target-gpu: &optional {condition: service_started, required: false}
      tail-gpu: *optional
      target-cpu: *optional
      tail-cpu: *optional

  target-gpu:
    <<: *engine
    profiles: [gpu]
    image: spectre-target
    pull_policy: build
    build: {context: ../.., target: target}
    command:
      - --model-path=${TARGET_MODEL:-Qwen/Qwen3-8B}
      - --served-model-name=big
    environment: [HF_TOKEN, SPECTRE_TARGET=1]
    networks: {default: {aliases: [target]}}
    # SGLang sizes its pool from the memory that is free at its start, so the tail goes first.
    depends_on:
      tail-gpu: {condition: service_healthy}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${TARGET_GPU:-0}"], capabilities: [gpu]}

  tail-gpu:
    <<: *engine
    profiles: [gpu]
    image: lmsysorg/sglang:v0.5.23
    command:
      - --model-path=${TAIL_MODEL:-Qwen/Qwen3-0.6B}
      - --served-model-name=small
      - --enable-priority-scheduling
      - --disable-priority-preemption
      - --mem-fraction-static=${TAIL_MEMORY:-0.15}
    environment: [HF_TOKEN]
    networks: {default: {aliases: [tail]}}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${TAIL_GPU:-0}"], capabilities: [gpu]}

  target-cpu:
    <<: *engine
    profiles: [cpu]
    image: spectre-cpu
    pull_policy: build
    build: {context: ../.., target: cpu}
    command:
      - --model-path=${TARGET_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --served-model-name=big
      - --device=cpu
      - --dtype=bfloat16
    environment: [HF_TOKEN, SPECTRE_TARGET=1]
    networks: {default: {aliases: [target]}}
    cpuset: ${TARGET_CPUS:-0}

  tail-cpu:
    <<: *engine
    profiles: [cpu]
    image: spectre-cpu-tail  # the same layers: two builds cannot share a name
    pull_policy: build
    build: {context: ../.., target: cpu}
    command:
      - --model-path=${TAIL_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --served-model-name=small
      - --enable-priority-scheduling
      - --disable-priority-preemption
      - --device=cpu
      - --dtype=bfloat16
    environment: [HF_TOKEN]
    networks: {default: {aliases: [tail]}}
    cpuset: ${TAIL_CPUS:-1}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/rules:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment:
      # Anyone who reaches the port may look, and there is no account that could change anything.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/spectre.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/spectre.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/spectre.yaml:ro
      - ../grafana:/etc/grafana/dashboards:ro

volumes:
  cache:
  prometheus:
