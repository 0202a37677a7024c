# yaml-language-server: $schema=../../../gateway/config.schema.json
# No client keys: the router's key passes through, and the engine checks it as before.
listen: 0.0.0.0:8000
status_listen: 0.0.0.0:9000
models:
  big:
    urls: [http://127.0.0.1:30000]
    key_file: /etc/spectre-keys/engine-key
    drafters: [small]
  small:
    urls: [http://tail:30000]
    key_file: /etc/spectre-keys/engine-key
shutdown:
  delay: 15s  # for the router to drop the pod
  drain: 10m
