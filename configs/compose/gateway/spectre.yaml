# yaml-language-server: $schema=../../../gateway/config.schema.json
# Edits take effect in about a second.
listen: 0.0.0.0:8000
models:
  big:
    urls: [http://target:30000]
    drafters: [small]
    speculate: 90%  # the rest are the baseline of the dashboard's speed-up
  small:
    urls: [http://tail:30000]
