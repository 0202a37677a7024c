source: >-
  vLLM 0.33.0, vllm/entrypoints, with the /adapters routes that model-hosting-container-standards
  0.1.16 adds to it
lent:
  GET: >-
    /health /metrics /load /version /kv_event_sources /tokenizer_info /is_paused /is_sleeping
    /get_world_size /fault_tolerance/status /v1/responses/{response_id} /v1/realtime /docs
    /docs/oauth2-redirect /ready /readyz
  GET,POST: /ping
  POST: >-
    /v1/completions /v1/chat/completions /v1/chat/completions/batch /v1/responses
    /v1/responses/{response_id}/cancel /v1/messages /v1/messages/count_tokens /cohere/v2/chat
    /cohere/v2/chat/render /generative_scoring /v1/systemone /v1/decisions /classify /v1/embeddings
    /v2/embed /pooling /score /v1/score /rerank /v1/rerank /v2/rerank /v1/chat/completions/render
    /v1/chat/completions/derender /v1/completions/render /v1/completions/derender
    /v1/messages/render /v1/responses/render /inference/v1/generate /invocations /tokenize
    /detokenize /v1/audio/transcriptions /v1/audio/translations
assembled:
  GET: /v1/models
own_key:
  GET: /server_info /static/{file}
closed:
  GET: /weight_info
  POST: >-
    /fault_tolerance/apply /init_weight_transfer_engine /shutdown_weight_transfer_engine
    /weight_checker /scale_elastic_ep /is_scaling_elastic_ep
pool:
  POST: >-
    /abort_requests /inference/v1/abort_requests /pause /resume /sleep /wake_up /reset_prefix_cache
    /reset_mm_cache /reset_encoder_cache /release_kv_cache_memory /collective_rpc /start_profile
    /stop_profile /start_weight_update /start_draft_weight_update /update_weights
    /finish_weight_update /update_weight_version /v1/load_lora_adapter /v1/unload_lora_adapter
    /adapters
  DELETE: /adapters/{adapter_name}
priority_headers: x-vllm-priority
other_headers: >-
  x-request-id x-session-id x-data-parallel-rank endpoint-load-metrics-format traceparent tracestate
  x-amzn-sagemaker-adapter-identifier x-amzn-sagemaker-adapter-alias x-amzn-sagemaker-session-id
