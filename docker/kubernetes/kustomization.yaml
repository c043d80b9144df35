apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [volumes.yaml, deployment.yaml, service.yaml, scaling.yaml]
images:
  - {name: motet, newName: registry.example.com/motet, newTag: 0.1.0}  # where you pushed it
