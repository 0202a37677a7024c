# helm install spectre configs/helm/spectre -f configs/helm/front-door.yaml
# Each URL is a headless Service, like those in configs/kubernetes/engines.
config:
  models:
    big:
      urls: [http://target:30000]
      drafters: [small]
    small:
      urls: [http://tail:30000]
