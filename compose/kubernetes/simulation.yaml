apiVersion: v1
kind: Service
metadata:
  name: simulation
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: simulation}
  ports:
    - {name: grpc, port: 50052, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: simulation
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: simulation}
  template:
    metadata:
      labels: {app.kubernetes.io/component: simulation}
    spec:
      containers:
        - name: service
          # One worker for each core that is requested.
          args: [serve, simulation, "--listen=0.0.0.0:50052", --workers=2]
          ports:
            - {name: grpc, containerPort: 50052}
          resources:
            requests: {cpu: "2", memory: 1Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: simulation
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: simulation}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
