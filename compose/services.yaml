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
    test: [CMD, python, -m, policyfuzz_services.rpc.probe, "127.0.0.1:50050"]
    interval: 30s
    timeout: 10s
    start_period: 60s
  environment:
    POLICYFUZZ_SIMULATION: simulation:50052
    POLICYFUZZ_AGENT: agent:50053
    POLICYFUZZ_VALIDATION: validation:50054
    POLICYFUZZ_FUZZER: fuzzer:50055
    POLICYFUZZ_METRICS: metrics:50056
    # Ports are published on 127.0.0.1 only. A token that is set is required all the same.
    POLICYFUZZ_ALLOW_ANONYMOUS: "true"
    # These pass through from the shell, or from .env.
    POLICYFUZZ_TOKEN:
    POLICYFUZZ_WORKERS:
    POLICYFUZZ_AT_ONCE:
    POLICYFUZZ_PATIENCE:
    POLICYFUZZ_ALLOW_ENV:
    POLICYFUZZ_ALLOW_TEXT:

# Services stop in the reverse order of depends_on, so campaigns can write their checkpoints.
services:
  campaign:
    <<: *service
    command: serve campaign --listen 0.0.0.0:50051
    ports: ["127.0.0.1:${POLICYFUZZ_PORT:-50051}:50051"]
    depends_on: [fuzzer, validation]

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
        EXTRAS: ${POLICYFUZZ_EXTRAS:-box2d}

volumes:
  campaigns:
