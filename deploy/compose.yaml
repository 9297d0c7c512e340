# A whole cluster on one machine: POSTGRES_PASSWORD=... docker compose -f deploy/compose.yaml up
name: covey

x-covey: &covey
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      PROJECT: ${PROJECT:-deploy/project}
  environment:
    POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    COVEY_TOKEN:
    COVEY_JOURNAL_KEY:
    ANTHROPIC_API_KEY:
    OPENAI_API_KEY:
  depends_on:
    postgres: {condition: service_healthy}
    temporal: {condition: service_healthy}
  init: true
  restart: unless-stopped

services:
  worker:
    <<: *covey
    command: [worker]
    deploy: {replicas: 3}
    stop_grace_period: 30s # Longer than engine.drain, and the five seconds that an effect gets.

  server:
    <<: *covey
    command: [serve, --host, 0.0.0.0]
    ports: ["127.0.0.1:7420:7420"]

  postgres:
    image: postgres:18
    environment:
      POSTGRES_USER: covey
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: [journal:/var/lib/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, covey]
      interval: 2s
      retries: 30

  # The development server. For production, use a Temporal cluster or Temporal Cloud.
  temporal:
    image: temporalio/temporal:1.7.0
    command: [server, start-dev, --ip, 0.0.0.0, --db-filename, /home/temporal/state.db]
    volumes: [temporal:/home/temporal]
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace, default]
      interval: 2s
      retries: 30

volumes:
  journal:
  temporal:
