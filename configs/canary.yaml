# yaml-language-server: $schema=../gateway/config.schema.json
# A tenth of the requests get drafts. Compare the latency metrics by their `arm` label, then raise
# the share and save: the gateway reloads the file. 0 stops all drafts at once.
models:
  big:
    urls: [http://127.0.0.1:30000]
    drafters: [small]
    speculate: 10%
  small:
    urls: [http://127.0.0.1:30001]
