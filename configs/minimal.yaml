# yaml-language-server: $schema=../gateway/config.schema.json
# One target that borrows one small model. Clients send "big" or "small" as the model.
listen: 127.0.0.1:8000
models:
  big:
    urls: [http://127.0.0.1:30000]
    drafters: [small]
  small:
    urls: [http://127.0.0.1:30001]
