source: sglang-router 0.3.2
lent:
  GET: >-
    /liveness /readiness /health /health_generate /engine_metrics /get_model_info
    /v1/responses/{response_id}/input_items
  GET,DELETE: /v1/responses/{response_id} /v1/conversations/{conversation_id}/items/{item_id}
  GET,POST: /v1/conversations/{conversation_id}/items
  GET,POST,DELETE: /v1/conversations/{conversation_id}
  POST: >-
    /generate /v1/chat/completions /v1/completions /rerank /v1/rerank /v1/responses /v1/embeddings
    /v1/classify /v1/responses/{response_id}/cancel /v1/conversations /v1/tokenize /v1/detokenize
    /parse/function_call /parse/reasoning
assembled:
  GET: /v1/models
own_key:
  GET: >-
    /get_server_info /get_loads /v1/tokenizers /v1/tokenizers/{tokenizer_id}
    /v1/tokenizers/{tokenizer_id}/status
closed:
  GET: >-
    /ha/status /ha/health /ha/workers /ha/workers/{worker_id} /ha/policies /ha/policies/{model_id}
    /ha/rate-limit/stats /ha/config/{key}
  GET,POST: /workers /wasm /ha/rate-limit
  GET,PUT,DELETE: /workers/{worker_id}
  POST: /v1/tokenizers /ha/config /ha/shutdown
  DELETE: /wasm/{module_uuid} /v1/tokenizers/{tokenizer_id}
pool:
  POST: /flush_cache
other_headers: x-smg-routing-key x-smg-target-worker
