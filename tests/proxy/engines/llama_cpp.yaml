source: llama.cpp f5e6915c2 (in llama-cpp-python 0.3.38), tools/server
lent:
  GET: / /health /v1/health /metrics /props /models /models/sse /v1/realtime
  GET,DELETE: /v1/stream
  POST: >-
    /completion /completions /v1/completions /chat/completions /v1/chat/completions
    /v1/chat/completions/control /v1/responses /responses /v1/audio/transcriptions
    /audio/transcriptions /tts /v1/audio/speech /audio/speech /v1/messages /infill /embedding
    /embeddings /v1/embeddings /rerank /reranking /v1/rerank /v1/reranking /v1/systemone /tokenize
    /detokenize /apply-template /chat/completions/input_tokens /v1/chat/completions/input_tokens
    /responses/input_tokens /v1/responses/input_tokens /v1/messages/count_tokens /v1/streams/lookup
assembled:
  GET: /v1/models
closed:
  GET: /lora-adapters /slots /models?reload=1
  GET,POST: /tools /cors-proxy
  POST: /slots/{id_slot} /predict
pool:
  POST: /props /lora-adapters /models/load /models/unload
  POST,DELETE: /models
other_headers: x-conversation-id x-tool-cwd x-tool-runtime x-resp-type
