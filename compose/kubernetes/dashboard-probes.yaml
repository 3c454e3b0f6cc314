# The dashboard speaks HTTP, and has no Prometheus metrics.
- {op: remove, path: /spec/template/metadata/annotations}
- {op: remove, path: /spec/template/spec/containers/0/startupProbe/grpc}
- {op: remove, path: /spec/template/spec/containers/0/readinessProbe/grpc}
- {op: remove, path: /spec/template/spec/containers/0/livenessProbe/grpc}
- {op: add, path: /spec/template/spec/containers/0/startupProbe/httpGet, value: {path: /health, port: 8050}}
- {op: add, path: /spec/template/spec/containers/0/readinessProbe/httpGet, value: {path: /health, port: 8050}}
- {op: add, path: /spec/template/spec/containers/0/livenessProbe/httpGet, value: {path: /health, port: 8050}}
