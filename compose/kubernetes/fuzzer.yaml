apiVersion: v1
kind: Service
metadata:
  name: fuzzer
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: fuzzer}
  ports:
    - {name: grpc, port: 50055, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fuzzer
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: fuzzer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: fuzzer}
    spec:
      containers:
        - name: service
          args: [serve, fuzzer, "--listen=0.0.0.0:50055"]
          ports:
            - {name: grpc, containerPort: 50055}
          resources:
            requests: {cpu: "1", memory: 1Gi}
