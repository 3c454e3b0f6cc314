x-service: &service
  image: ${POLICYFUZZ_IMAGE:-policyfuzz:local}
  # The metrics service builds the image, and no registry has it.
  pull_policy: never
  restart: unless-stopped
  # Longer than a service takes to drain.
  stop_grace_period: 45s
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local
  healthcheck:
    test: [CMD, python, -m, policyfuzz_services.runtime.rpc.probe, "127.0.0.1:50050"]
    interval: 30s
    timeout: 10s
    start_period: 60s
  environment: &environment
    POLICYFUZZ_SIMULATION: simulation:50052
    POLICYFUZZ_AGENT: agent:50053
    POLICYFUZZ_VALIDATION: validation:50054
    POLICYFUZZ_FUZZER: fuzzer:50055
    POLICYFUZZ_METRICS: metrics:50056
    POLICYFUZZ_ROUTE: carla=carla-simulation:50052
    # Ports are published on 127.0.0.1 only. A token that is set is required all the same.
    POLICYFUZZ_ALLOW_ANONYMOUS: "true"
    # These pass through from the shell, or from .env.
    POLICYFUZZ_TOKEN:
    POLICYFUZZ_WORKERS:
    POLICYFUZZ_AT_ONCE:
    POLICYFUZZ_JOBS_AT_ONCE:
    POLICYFUZZ_PATIENCE:
    POLICYFUZZ_POLICIES:
    POLICYFUZZ_ALLOW_ENV:
    POLICYFUZZ_ALLOW_TEXT:
    POLICYFUZZ_CARLA_RELEASE:

# CARLA's client must be its server's version, which has no wheel beyond Python 3.10.
x-carla-client: &carla-client
  <<: *service
  image: ${POLICYFUZZ_CARLA_IMAGE:-policyfuzz:carla}
  profiles: [carla, carla-cpu]
  networks: [default, simulator]

x-carla-server: &carla-server
  image: carlasim/carla:0.9.15
  restart: unless-stopped
  logging:
    driver: local
  networks:
    simulator:
      aliases: [carla-server]

# Services stop in the reverse order of depends_on, so campaigns can write their checkpoints.
services:
  campaign:
    <<: *service
    command: serve campaign --listen 0.0.0.0:50051
    ports: ["127.0.0.1:${POLICYFUZZ_PORT:-50051}:50051"]
    depends_on: [fuzzer, validation]

  dashboard:
    <<: *service
    command: >-
      dashboard --listen 0.0.0.0:8050 --server campaign:50051
      --public-server 127.0.0.1:${POLICYFUZZ_PORT:-50051}
    ports: ["127.0.0.1:${POLICYFUZZ_DASHBOARD_PORT:-8050}:8050"]
    depends_on: [campaign]
    # It opens only a connection, which works with and without TLS.
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8050"]
      interval: 30s
      start_period: 60s

  fuzzer:
    <<: *service
    command: serve fuzzer --listen 0.0.0.0:50055
    depends_on: [simulation]

  validation:
    <<: *service
    command: serve validation --listen 0.0.0.0:50054
    depends_on: [simulation]

  simulation:
    <<: *service
    command: serve simulation --listen 0.0.0.0:50052
    depends_on: [agent]
    # The operator's own environments. Without a folder, an empty volume stands in its place.
    volumes: ["${POLICYFUZZ_ENV_DIR:-no-envs}:/envs:ro"]
    environment:
      <<: *environment
      PYTHONPATH: /envs
      POLICYFUZZ_LOAD_ENV:

  agent:
    <<: *service
    command: serve agent --listen 0.0.0.0:50053
    depends_on: [metrics]

  metrics:
    <<: *service
    command: serve metrics --listen 0.0.0.0:50056
    volumes: ["campaigns:/store"]
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args:
        PYTHON_VERSION: ${POLICYFUZZ_PYTHON_VERSION:-3.11}
        TORCH_INDEX: ${POLICYFUZZ_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
        EXTRAS: ${POLICYFUZZ_EXTRAS:-all}

  carla-simulation:
    <<: *carla-client
    command: serve simulation --listen 0.0.0.0:50052 --agent carla-agent:50053 --carla carla-server:2000
    depends_on: [carla-agent]
    # The server's image has no client, so its readiness is checked from here.
    healthcheck:
      test: >-
        python -m policyfuzz_services.runtime.rpc.probe 127.0.0.1:50050 &&
        python -m policyfuzz_services.simulation.environments.carla.client.ready carla-server:2000
      interval: 30s
      timeout: 40s
      start_period: 180s

  carla-agent:
    <<: *carla-client
    command: serve agent --listen 0.0.0.0:50053 --carla carla-server:2000 --pcla /pcla
    depends_on: [metrics]
    # Without a checkout, an empty volume stands in its place.
    volumes: ["${POLICYFUZZ_PCLA:-no-pcla}:/pcla:ro"]
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args:
        PYTHON_VERSION: "3.10"
        TORCH_INDEX: ${POLICYFUZZ_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
        EXTRAS: carla

  carla:
    <<: *carla-server
    profiles: [carla]
    command: /bin/bash ./CarlaUE4.sh -RenderOffScreen -nosound -carla-rpc-port=2000
    environment:
      NVIDIA_DRIVER_CAPABILITIES: all
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  carla-cpu:
    <<: *carla-server
    profiles: [carla-cpu]
    command: /bin/bash ./CarlaUE4.sh -nullrhi -nosound -carla-rpc-port=2000

networks:
  # CARLA has no authentication.
  simulator:
    internal: true

volumes:
  campaigns:
  no-envs:
  no-pcla:
