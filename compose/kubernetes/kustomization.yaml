apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - campaign.yaml
  - simulation.yaml
  - agent.yaml
  - validation.yaml
  - fuzzer.yaml
  - metrics.yaml
  - dashboard.yaml
  - network-policy.yaml
labels:
  - pairs: {app.kubernetes.io/name: policyfuzz}
    includeSelectors: true
patches:
  - path: pod.yaml
    target: {kind: Deployment}
  - path: dashboard-probes.yaml
    target: {kind: Deployment, name: dashboard}
configMapGenerator:
  - name: policyfuzz
    literals:
      - POLICYFUZZ_SIMULATION=simulation:50052
      - POLICYFUZZ_AGENT=agent:50053
      - POLICYFUZZ_VALIDATION=validation:50054
      - POLICYFUZZ_FUZZER=fuzzer:50055
      - POLICYFUZZ_METRICS=metrics:50056
