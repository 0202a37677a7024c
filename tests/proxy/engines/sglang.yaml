source: SGLang 0.5.23, sglang/srt/entrypoints
lent:
  GET,HEAD: /
  GET: >-
    /ready /health /health_generate /ping /metrics /model_info /get_model_info /v1/loads /v1/realtime
    /v1/responses/{response_id} /openapi.json /docs /docs/oauth2-redirect /redoc
  POST,PUT: /generate /encode /classify /v1/rerank
  GET,POST: /open_session /close_session
  POST: >-
    /v1/completions /v1/chat/completions /v1/embeddings /v1/classify /v1/tokenize /tokenize
    /v1/detokenize /detokenize /v1/audio/transcriptions /v1/score /v1/decisions /v1/systemone
    /v1/responses /v1/responses/{response_id}/cancel /v1/messages /v1/messages/count_tokens
    /api/chat /api/generate /api/show /invocations /vertex_generate /parse_function_call
    /separate_reasoning
assembled:
  GET: /v1/models /v1/models/{model:path} /api/tags
own_key:
  GET: /server_info /get_server_info
closed:
  GET: >-
    /list_external_corpora /hicache/storage-backend /get_hicache_l3_cache_layout
    /get_remote_instance_transfer_engine_info /remote_instance_transfer_engine_info
    /is_scaling_elastic_ep
  GET,POST: /get_weights_by_name /weights_checker
  POST: >-
    /init_weights_send_group_for_remote_instance /send_weights_to_remote_instance
    /init_weights_update_group /destroy_weights_update_group /pd_role_switch /scale_elastic_ep
pool:
  GET,POST: >-
    /flush_cache /start_profile /stop_profile /set_trace_level /freeze_gc /configure_logging
    /start_expert_distribution_record /stop_expert_distribution_record
    /dump_expert_distribution_record /release_memory_occupation /resume_memory_occupation /slow_down
  POST,PUT: /set_internal_state
  PUT,DELETE: /hicache/storage-backend
  POST: >-
    /abort_request /pause_generation /continue_generation /hicache/storage-backend/clear
    /add_external_corpus /remove_external_corpus /dumper/{method} /update_weights_from_disk
    /update_weights_from_tensor /update_weights_from_distributed /update_weights_from_ipc
    /update_weight_version /begin_weight_update /end_weight_update /load_lora_adapter
    /load_lora_adapter_from_tensors /unload_lora_adapter
priority_headers: x-override-priority
other_headers: >-
  x-override-rid x-override-bootstrap-host x-override-bootstrap-port x-override-bootstrap-room
  x-override-conversation-id x-override-routed-dp-rank x-override-disagg-prefill-dp-rank
  x-data-parallel-rank x-smg-routing-key x-sglext-return-input-ids x-sglext-return-output-ids
  x-sglext-ids-framed traceparent tracestate
