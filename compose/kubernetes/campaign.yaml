apiVersion: v1
kind: Service
metadata:
  name: campaign
spec:
  selector: {app.kubernetes.io/component: campaign}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: campaign
spec:
  # Never two at once: each would take up the other's campaigns.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: campaign}
  template:
    metadata:
      labels: {app.kubernetes.io/component: campaign}
    spec:
      containers:
        - name: service
          # Rollouts at once: enough for the most simulation replicas that the autoscaler starts.
          args: [serve, campaign, "--listen=0.0.0.0:50051", --workers=32]
          ports:
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
