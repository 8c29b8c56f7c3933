# `make up` writes the secrets to .env and starts this. docs/cluster.md describes it.
name: kinspace

x-broker: &broker
  KINSPACE_BROKER_URL: redis://:${REDIS_PASSWORD:?run make up}@redis:6379/0

x-settings: &settings
  <<: *broker
  KINSPACE_DATABASE_URL: postgresql://kinspace:${POSTGRES_PASSWORD:?run make up}@postgres:5432/kinspace
  KINSPACE_S3_ENDPOINT: http://minio:9000
  KINSPACE_S3_ACCESS_KEY: ${KINSPACE_S3_ACCESS_KEY:?run make up}
  KINSPACE_S3_SECRET_KEY: ${KINSPACE_S3_SECRET_KEY:?run make up}
  KINSPACE_S3_BUCKET: kinspace
  KINSPACE_INBOX: inbox
  KINSPACE_ALLOWED_SOURCES: ${KINSPACE_ALLOWED_SOURCES:-}
  KINSPACE_CACHE: /cache/kinspace
  HF_HOME: /cache/huggingface
  # For sources in your own S3. A variable with no value is passed on only if it is set.
  AWS_CONFIG_FILE: /aws/config
  AWS_SHARED_CREDENTIALS_FILE: /aws/credentials
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_PROFILE:
  AWS_REGION:
  AWS_DEFAULT_REGION:
  AWS_ROLE_ARN:
  AWS_WEB_IDENTITY_TOKEN_FILE:
  AWS_CONTAINER_CREDENTIALS_RELATIVE_URI:
  AWS_CONTAINER_CREDENTIALS_FULL_URI:
  AWS_CONTAINER_AUTHORIZATION_TOKEN:
  AWS_EC2_METADATA_DISABLED:

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 6
  start_period: 60s

x-heartbeat: &heartbeat
  <<: *often
  test: [CMD, python, -c, "import os, time; exit(time.time() - os.path.getmtime('heartbeat') > 15)"]

x-kinspace: &kinspace
  build: .
  init: true
  restart: unless-stopped
  environment: *settings
  volumes: [weights:/cache, "${AWS_FOLDER:-aws}:/aws:ro"]
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

services:
  postgres:
    image: pgvector/pgvector:0.8.6-pg18
    # Each process of a worker keeps connections of its own.
    command: [postgres, -c, maintenance_work_mem=1GB, -c, max_connections=500]
    # A parallel index build holds all of maintenance_work_mem in shared memory.
    shm_size: 2g
    init: true
    restart: unless-stopped
    environment:
      POSTGRES_USER: kinspace
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make up}
    expose: ["5432"]
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *often
      # While it sets up a new database, the image runs a server that has no TCP port.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kinspace]

  redis:
    image: redis:8
    # No `init`: Redis clears its own arguments, but an init process would show the password in `ps`.
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?run make up}
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
      - --appendonly
      - "no"
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make up}
    expose: ["6379"]
    healthcheck:
      <<: *often
      test: [CMD, redis-cli, -e, ping]

  minio:
    image: ${MINIO_IMAGE:-pgsty/silo:RELEASE.2026-09-03T13-18-01Z}
    command: [server, /data]
    init: true
    restart: unless-stopped
    environment:
      MINIO_ROOT_USER: ${KINSPACE_S3_ACCESS_KEY:?run make up}
      MINIO_ROOT_PASSWORD: ${KINSPACE_S3_SECRET_KEY:?run make up}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
    ports: ["127.0.0.1:${S3_PORT:-9000}:9000"]
    volumes: [objects:/data]
    healthcheck:
      <<: *often
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]

  migrate:
    <<: *kinspace
    command: [kinspace, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      minio: {condition: service_healthy}

  api:
    <<: *kinspace
    command: [kinspace, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      KINSPACE_TOKEN: ${KINSPACE_TOKEN:?run make up}
      KINSPACE_FLOWER_URL: ${KINSPACE_FLOWER_URL:-http://127.0.0.1:${FLOWER_PORT:-5555}}
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]

  scheduler:
    <<: *kinspace
    command: [kinspace, scheduler, --heartbeat, heartbeat]
    healthcheck: *heartbeat

  worker:
    <<: *kinspace
    command: [kinspace, worker, --heartbeat, heartbeat]
    environment:
      <<: *settings
      KINSPACE_WORKERS: ${KINSPACE_WORKERS:-}
    # A worker finishes the jobs that it holds.
    stop_grace_period: 60s
    healthcheck: *heartbeat

  flower:
    <<: *kinspace
    command: [kinspace, flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *broker
      KINSPACE_FLOWER_PASSWORD: ${KINSPACE_FLOWER_PASSWORD:?run make up}
    ports: ["127.0.0.1:${FLOWER_PORT:-5555}:5555"]
    volumes: []
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5555/healthcheck', trust_env=False).raise_for_status()"]

volumes:
  postgres:
  objects:
  weights:
  # Empty. AWS_FOLDER takes its place.
  aws:
