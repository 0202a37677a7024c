# Gateways in front of all models. Clients use the Service `spectre`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
  - ../engines  # leave out where the engines already run
configMapGenerator:
  - name: spectre
    files: [spectre.yaml]
    options:
      disableNameSuffixHash: true  # the name stays, so an edit reloads the pods and restarts none
images:  # set newName to where you pushed them
  - {name: spectre-gateway, newName: spectre-gateway, newTag: 0.1.0}
  - {name: spectre-target, newName: spectre-target, newTag: 0.1.0}
