name: policyfuzz
include:
  - compose/services.yaml
