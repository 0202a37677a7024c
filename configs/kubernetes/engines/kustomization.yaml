# A target and a tail, for the two layouts beside this folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - target.yaml
  - tail.yaml
