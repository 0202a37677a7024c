# yaml-language-server: $schema=../gateway/config.schema.json
# Would drafts help? `big` is a stock engine, and its answers pass untouched. One in twenty is
# replayed against each candidate in its idle time; /spectre/ shows the predicted speed-ups.
models:
  big:
    urls: [http://127.0.0.1:30000]
    drafters: [small, medium]
    shadow: 5%
  small:
    urls: [http://127.0.0.1:30001]
  medium:
    urls: [http://127.0.0.1:30002]
