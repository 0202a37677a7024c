# yaml-language-server: $schema=../gateway/config.schema.json
# One gateway in each target's pod, behind a router that takes port 8000 for the engine.
# Requests go to `target` under whatever name the engine serves.
listen: 0.0.0.0:8000
models:
  target:
    urls: [http://127.0.0.1:30000]
    drafters: [drafter]
  drafter:
    # A headless service: each of its addresses is a replica.
    urls:
      - http://${DRAFTER_HOST:-drafter}:30000
