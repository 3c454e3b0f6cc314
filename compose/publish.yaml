# Publishes the inner services on 127.0.0.1, for tools that call them. One replica of each only.
#   docker compose -f compose.yaml -f compose/publish.yaml up
services:
  simulation:
    ports: ["127.0.0.1:50052:50052"]
  agent:
    ports: ["127.0.0.1:50053:50053"]
  validation:
    ports: ["127.0.0.1:50054:50054"]
  fuzzer:
    ports: ["127.0.0.1:50055:50055"]
  metrics:
    ports: ["127.0.0.1:50056:50056"]
