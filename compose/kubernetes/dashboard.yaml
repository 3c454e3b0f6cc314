# The network policy admits nothing to it; reach it on loopback with
#   kubectl port-forward service/dashboard 8050
apiVersion: v1
kind: Service
metadata:
  name: dashboard
spec:
  selector: {app.kubernetes.io/component: dashboard}
  ports:
    - {name: http, port: 8050}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: dashboard
spec:
  # Each replica would have sessions of its own.
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/component: dashboard}
    spec:
      containers:
        - name: service
          args:
            - dashboard
            - --server=campaign:50051
            - --public-server=127.0.0.1:50051
            - --listen=0.0.0.0:8050
          ports:
            - {name: http, containerPort: 8050}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
