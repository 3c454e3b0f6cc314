apiVersion: v1
kind: Service
metadata:
  name: carla
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: carla}
  ports:
    - {name: rpc, port: 2000}
    - {name: streaming, port: 2001}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: carla
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: carla}
  template:
    metadata:
      labels: {app.kubernetes.io/component: carla}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: carlasim/carla:0.9.15
          command: [/bin/bash, ./CarlaUE4.sh, -RenderOffScreen, -nosound, -carla-rpc-port=2000]
          env:
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: all}
          ports:
            - {name: rpc, containerPort: 2000}
            - {name: streaming, containerPort: 2001}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
        # The server's image has no client to ask whether a world is there.
        - name: readiness
          image: policyfuzz
          command: [sleep, infinity]
          readinessProbe:
            exec:
              command:
                - python
                - -m
                - policyfuzz_services.simulation.environments.carla.client.ready
                - 127.0.0.1:2000
            periodSeconds: 20
            timeoutSeconds: 40
            # Loading a town keeps the server silent for a while.
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext: *unprivileged
