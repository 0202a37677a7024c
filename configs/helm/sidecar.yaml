# helm install big configs/helm/spectre -f configs/helm/sidecar.yaml
mode: sidecar
engine:
  type: vllm
  model: Qwen/Qwen3-32B
  name: big
config:
  models:
    big:
      drafters: [small]
    small:
      urls: [http://tail:30000]  # a headless Service
