# yaml-language-server: $schema=../gateway/config.schema.json
# The front door of several models, with keys. Set CLIENT_KEY and ENGINE_KEY in the environment.
listen: 0.0.0.0:8000
status_listen: 127.0.0.1:9000
client_keys:
  - ${CLIENT_KEY}
# tls: {cert_file: /etc/spectre/tls.crt, key_file: /etc/spectre/tls.key}
default: chat
models:
  chat:
    urls: [http://chat-0:30000, http://chat-1:30000]
    key: ${ENGINE_KEY}
    aliases: [sql-adapter]
    drafters: [mini]
  code:
    urls: [http://code:30000]
    key: ${ENGINE_KEY}
    drafters: [mini]
  mini:
    urls: [http://mini:30000]
    key: ${ENGINE_KEY}
    max_slowdown: 5%
  embed:
    urls: [http://embed:30000]
limits:
  body: 16MB
  requests: 4000
shutdown:
  delay: 5s
  drain: 5m
