"""A client of Baton's gRPC API. The messages and stubs are in `baton.v1`."""

from baton._async_client import AsyncClient
from baton._client import Client
from baton._connection import Tls
from baton.v1.inference_pb2 import (
    ChatMessage,
    Completion,
    Conversation,
    FinishReason,
    SamplingParams,
    Scheduling,
)

__all__ = [
    "AsyncClient",
    "ChatMessage",
    "Client",
    "Completion",
    "Conversation",
    "FinishReason",
    "SamplingParams",
    "Scheduling",
    "Tls",
]
