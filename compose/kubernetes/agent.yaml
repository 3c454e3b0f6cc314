apiVersion: v1
kind: Service
metadata:
  name: agent
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: agent}
  ports:
    - {name: grpc, port: 50053, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/component: agent}
    spec:
      containers:
        - name: service
          args: [serve, agent, "--listen=0.0.0.0:50053"]
          ports:
            - {name: grpc, containerPort: 50053}
          resources:
            requests: {cpu: "1", memory: 512Mi}
