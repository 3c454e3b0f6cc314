# Adds a CARLA server. The image `policyfuzz` must be built with PYTHON_VERSION=3.10 and EXTRAS=carla.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
  - carla.yaml
# This label puts the server under the base's network policy, which keeps its ports internal.
labels:
  - pairs: {app.kubernetes.io/name: policyfuzz}
    includeSelectors: true
configMapGenerator:
  - name: policyfuzz
    behavior: merge
    literals:
      - POLICYFUZZ_CARLA=carla:2000
# A server has one owner, so there is one simulation pod, also during an update.
patches:
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: simulation}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: simulation}
      spec:
        replicas: 1
        strategy: {type: Recreate}
