name: kernelhub

# The sandbox needs no privilege and no capability. It does need Landlock in the host's kernel, and a seccomp profile
# that allows Landlock, seccomp, process_vm_readv and process_vm_writev, as Docker's default does from version 23.
x-kernelhub: &kernelhub
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  logging: {driver: local}  # Docker's default never rotates.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    DATABASE_URL: postgresql://kernelhub:${POSTGRES_PASSWORD:?Set it in deploy/.env}@database/kernelhub
  depends_on:
    database:
      condition: service_healthy

services:
  database:
    image: pgvector/pgvector:pg18
    command: [postgres, -c, max_connections=300]
    restart: unless-stopped
    logging: {driver: local}
    shm_size: 1gb
    environment:
      POSTGRES_USER: kernelhub
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in deploy/.env}
    volumes: ["database:/var/lib/postgresql"]
    healthcheck:
      # Over TCP, since the server that initializes the volume listens on a socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=kernelhub]
      interval: 5s
      retries: 24

  web:
    <<: *kernelhub
    hostname: web
    env_file: .env  # The containers that run kernels get no key.
    command: [up, --bind, 0.0.0.0, --no-devices]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["web:/var/lib/kernelhub"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]
      start_period: 2m

  cpu:
    <<: *kernelhub
    hostname: cpu
    command: [worker, --only, cpu]
    volumes: ["cpu:/var/lib/kernelhub"]

  # The locks that keep two timings apart lie in a home, so one container serves all of a host's cards.
  gpu:
    <<: *kernelhub
    profiles: [gpu]
    hostname: gpu
    command: [worker, --only, cuda]
    volumes: ["gpu:/var/lib/kernelhub"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  database:
  web:
  cpu:
  gpu:
