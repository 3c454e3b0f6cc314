apiVersion: v1
kind: Service
metadata:
  name: metrics
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: metrics}
  ports:
    - {name: grpc, port: 50056, appProtocol: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: metrics
spec:
  # The only writer of the volume.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: metrics}
  template:
    metadata:
      labels: {app.kubernetes.io/component: metrics}
    spec:
      containers:
        - name: service
          args: [serve, metrics, "--listen=0.0.0.0:50056", --workers=4]
          ports:
            - {name: grpc, containerPort: 50056}
          resources:
            # Jobs run here, and a repair or a monitor trains a network.
            requests: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: store, mountPath: /store}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: campaigns}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: campaigns
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
