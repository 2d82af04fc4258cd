#!/bin/sh
# chat.sh HOST:PORT: prints the deltas of an answer as JSON. grpcurl learns the API from the server.
set -eu

# grpcurl expands the variable itself, which keeps the key out of the process list.
# shellcheck disable=SC2016
BATON_API_KEY=${BATON_API_KEY:-none} grpcurl -plaintext \
  -expand-headers -rpc-header 'authorization: Bearer ${BATON_API_KEY}' \
  -d @ "$1" baton.v1.Inference/ChatStream <<'JSON'
{
  "conversation": {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
  "sampling": {"temperature": 0, "max_tokens": 64}
}
JSON
