apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: policyfuzz
spec:
  podSelector:
    matchLabels: &own {app.kubernetes.io/name: policyfuzz}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector: {matchLabels: *own}
    # The campaign service, which asks for the token.
    - ports: [{port: 50051}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9464}]
  egress:
    - to:
        - podSelector: {matchLabels: *own}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
