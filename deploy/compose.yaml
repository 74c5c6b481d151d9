# A fleet on one machine. docs/kubernetes.md has the commands, and the first of them makes the passwords.
name: pretune

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-pretune: &pretune
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE: ${PRETUNE_BASE:-python:3.12-slim}
      EXTRAS: ${PRETUNE_EXTRAS-auto}
      TORCH: ${PRETUNE_TORCH-torch==2.11.0}
  init: true
  tmpfs: [/tmp]
  environment:
    HOME: /tmp
    PRETUNE_URL: redis://fleet@redis:6379
    PRETUNE_PASSWORD_FILE: /run/secrets/fleet
  secrets: [fleet]
  depends_on:
    redis: {condition: service_healthy}

x-worker: &worker
  <<: *pretune
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import http.client as h; c = h.HTTPConnection("127.0.0.1:8080"); c.request("GET", "/ready"); exit(c.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 2m

services:
  redis:
    <<: *confined
    image: redis:8
    user: redis
    entrypoint: [sh, /etc/redis/start-redis.sh]
    command: [--maxmemory, "${PRETUNE_MAXMEMORY:-2gb}"]
    ports: ["${PRETUNE_BIND:-127.0.0.1}:6379:6379"]
    tmpfs: [/tmp]
    volumes:
      - plans:/data
      - ./redis/users.acl:/etc/redis/users.acl:ro
      - ./helm/pretune/files/redis.conf:/etc/redis/redis.conf:ro
      - ./helm/pretune/files/start-redis.sh:/etc/redis/start-redis.sh:ro
      - ./helm/pretune/files/redis-ready.sh:/etc/redis/redis-ready.sh:ro
    secrets:
      - {source: admin, target: /etc/redis-passwords/admin}
      - {source: fleet, target: /etc/redis-passwords/fleet}
      - {source: runtime, target: /etc/redis-passwords/runtime}
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, sh, /etc/redis/redis-ready.sh]
      interval: 5s
      timeout: 5s
      start_period: 5m

  worker:
    <<: *worker
    command: [worker, --device=all, "--listen=127.0.0.1:8080", --json]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # Times NumPy, to try the fleet with no GPU.
  cpu-worker:
    <<: *worker
    profiles: [cpu]
    command: [worker, --device=cpu, "--listen=127.0.0.1:8080", --json]

  follower:
    <<: *pretune
    command: [submit, --misses, --follow, --json]

  metrics:
    <<: *pretune
    command: [metrics, "--listen=0.0.0.0:9464", --json]
    ports: ["${PRETUNE_BIND:-127.0.0.1}:9464:9464"]

volumes:
  plans:

secrets:
  admin: {file: secrets/admin}
  fleet: {file: secrets/fleet}
  runtime: {file: secrets/runtime}
