apiVersion: v1
kind: Service
metadata:
  name: validation
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: validation}
  ports:
    - {name: grpc, port: 50054, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: validation
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: validation}
  template:
    metadata:
      labels: {app.kubernetes.io/component: validation}
    spec:
      containers:
        - name: service
          args: [serve, validation, "--listen=0.0.0.0:50054"]
          ports:
            - {name: grpc, containerPort: 50054}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
