# A gateway in each target's pod. The router takes port 8000 of those pods for the engine.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../engines
patches:
  - path: gateway.yaml
  - target: {kind: Service, name: target}
    patch: |
      - {op: replace, path: /spec/ports, value: [{name: http, port: 8000, targetPort: http}]}
configMapGenerator:
  - name: spectre
    files: [spectre.yaml]
    options:
      disableNameSuffixHash: true  # the name stays, so an edit reloads the pods and restarts none
images:  # set newName to where you pushed them
  - {name: spectre-gateway, newName: spectre-gateway, newTag: 0.1.0}
  - {name: spectre-target, newName: spectre-target, newTag: 0.1.0}
