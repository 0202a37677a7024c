# yaml-language-server: $schema=../../../gateway/config.schema.json
listen: 0.0.0.0:8000
status_listen: 0.0.0.0:9000
client_keys_file: /etc/spectre-keys/client-keys
models:
  big:
    urls: [http://target:30000]
    key_file: /etc/spectre-keys/engine-key
    drafters: [small]
  small:
    urls: [http://tail:30000]
    key_file: /etc/spectre-keys/engine-key
shutdown:
  delay: 15s  # for load balancers to drop the pod
  drain: 10m
