# A Ray cluster of a head and two workers, and a job that runs a model on it. See docs/cluster.md.
name: ipusim

x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
  # Reaps the processes that Ray leaves, and passes signals on.
  init: true
  # Ray's object store lives there.
  shm_size: 1gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  head:
    <<: *node
    # With no CPUs it gets no tiles, so a model that is too large cannot bring the cluster down.
    command: >-
      ray start --head --port 6379 --num-cpus 0 --object-store-memory 200000000 --include-dashboard false --block
    healthcheck:
      test: [CMD, ray, health-check, --address, "head:6379"]
      interval: 5s
      timeout: 30s
      start_period: 60s

  worker:
    <<: *node
    command: ray start --address head:6379 --num-cpus 1 --object-store-memory 900000000 --block
    deploy:
      replicas: 2
    restart: on-failure
    depends_on:
      head:
        condition: service_healthy

  job:
    <<: *node
    # A driver needs a node of the cluster beside it. The words after the last one here are ipusim's.
    entrypoint:
      - sh
      - -c
      - >-
        ray start --address head:6379 --num-cpus 0 --object-store-memory 900000000 >/dev/null &&
        exec ipusim "$$@" --backend ray --address head:6379
      - job
    command: [run, "example:mlp", --actors, "2"]
    depends_on:
      worker:
        condition: service_started

networks:
  # No port is published, and nothing in the cluster can reach beyond it.
  default:
    internal: true
