# Choose one of the profiles gpu, cpu and replicas; add monitoring to any of them:
#   docker compose -f docker/compose.yaml --profile gpu --profile monitoring up --wait
# Whichever answers on port 8000 is called `speech` inside the network, and every motet
# server is called `replica`, which is how HAProxy and Prometheus find them.
name: motet

x-cuda-image: &cuda-image
  image: motet:cuda
  pull_policy: build
  build: {context: .., dockerfile: docker/Dockerfile}

x-cpu-image: &cpu-image
  image: motet:cpu
  pull_policy: build
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args: {TORCH_INDEX: "https://download.pytorch.org/whl/cpu"}

x-server: &server
  env_file: [{path: motet.env, required: false}]  # any MOTET_* setting, and HF_TOKEN
  volumes:
    - models:/var/lib/motet/models
    - kernels:/var/lib/motet/kernels
    - voices:/var/lib/motet/voices
  networks: {default: {aliases: [replica]}}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s  # a drain takes up to 25 s

x-published: &published {MOTET_PUBLISHED_ON: "${LISTEN:-127.0.0.1:8000}"}

x-front: &front
  ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
  networks: {default: {aliases: [replica, speech]}}

services:
  gpu:
    <<: [*front, *cuda-image, *server]
    profiles: [gpu]
    environment: &needs-gpu {<<: *published, MOTET_DEVICE: cuda}  # so that it stops if the GPU cannot be used
    deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}

  cpu:
    <<: [*front, *cpu-image, *server]
    profiles: [cpu]
    environment: {<<: *published, MOTET_DEVICE: cpu}
    command: [serve, demo]

  # One service for each GPU. HAProxy finds up to sixteen with no change to its file.
  replica-0:
    <<: [*cuda-image, *server]
    profiles: [replicas]
    environment: *needs-gpu
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]}}}

  replica-1:
    <<: *server
    image: motet:cuda
    pull_policy: never  # replica-0 builds it
    profiles: [replicas]
    environment: *needs-gpu
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]}}}

  haproxy:
    <<: *front
    image: haproxy:2.6.22-alpine
    profiles: [replicas]
    networks: {default: {aliases: [speech]}}
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v2.53.5
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    profiles: [monitoring]
    ports: ["127.0.0.1:3000:3000"]
    environment:  # read-only, with no account and so no default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/motet.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/motet.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/motet.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/motet.json:ro
    restart: unless-stopped

  # docker compose -f docker/compose.yaml run --rm bench --levels c1,r10
  bench:
    <<: *cpu-image
    profiles: [bench]
    entrypoint: [motet, bench, "http://speech:8000"]
    healthcheck: {disable: true}

volumes:
  models:
  kernels:
  voices:
  metrics:
