source: Ollama 0.24.0, server/routes.go
lent:
  GET,HEAD: / /api/version
  GET: /api/status /api/ps
  POST: >-
    /api/generate /api/chat /api/embed /api/embeddings /api/show /v1/chat/completions
    /v1/completions /v1/embeddings /v1/responses /v1/images/generations /v1/images/edits
    /v1/audio/transcriptions /v1/messages
assembled:
  GET,HEAD: /api/tags
  GET: /v1/models /v1/models/{model}
own_key:
  GET: /api/experimental/model-recommendations
closed:
  HEAD: /api/blobs/{digest}
  POST: /api/push /api/me /api/signout /api/experimental/web_search /api/experimental/web_fetch
  DELETE: /api/user/keys/{encodedKey}
pool:
  POST: /api/pull /api/create /api/copy /api/blobs/{digest}
  DELETE: /api/delete
