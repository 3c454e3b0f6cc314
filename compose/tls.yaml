# TLS on every gRPC port, and the dashboard's.
# The folder holds cert.pem, key.pem and ca.pem, readable by user 10001.
#   POLICYFUZZ_TLS_DIR=./tls docker compose -f compose.yaml -f compose/tls.yaml up
x-tls: &tls
  volumes: ["${POLICYFUZZ_TLS_DIR:?name the folder of the TLS files}:/tls:ro"]
  environment:
    POLICYFUZZ_TLS_CERT: /tls/cert.pem
    POLICYFUZZ_TLS_KEY: /tls/key.pem
    POLICYFUZZ_TLS_CA: /tls/ca.pem

services:
  campaign: *tls
  dashboard: *tls
  simulation: *tls
  agent: *tls
  validation: *tls
  fuzzer: *tls
  metrics: *tls
  carla-simulation: *tls
  carla-agent: *tls
