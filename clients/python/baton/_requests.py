"""Turns plain Python arguments into requests, for both clients."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

from baton.v1.inference_pb2 import (
    ChatMessage,
    ChatRequest,
    Conversation,
    GenerateRequest,
    SamplingParams,
    Scheduling,
    TokenIds,
    TokenizeRequest,
)

# Text, or token ids.
Prompt: TypeAlias = str | Iterable[int]
# What the user says; messages such as {"role": "user", "content": "Hi"}; or a whole Conversation.
Messages: TypeAlias = str | Iterable[ChatMessage | Mapping[str, Any]] | Conversation


class Options(TypedDict, total=False):
    """The fields that GenerateRequest and ChatRequest share."""

    model: str
    sampling: SamplingParams
    cache_salt: str
    scheduling: Scheduling


def _conversation(messages: Messages) -> Conversation:
    if isinstance(messages, Conversation):
        return messages
    if isinstance(messages, str):
        messages = [ChatMessage(role="user", content=messages)]
    return Conversation(
        messages=[m if isinstance(m, ChatMessage) else ChatMessage(**m) for m in messages]
    )


def generate_request(prompt: Prompt, options: Options) -> GenerateRequest:
    if isinstance(prompt, str):
        return GenerateRequest(text=prompt, **options)
    if isinstance(prompt, bytes | bytearray):
        raise TypeError("a prompt is str or token ids; decode bytes first")
    return GenerateRequest(tokens=TokenIds(ids=prompt), **options)


def chat_request(messages: Messages, options: Options) -> ChatRequest:
    return ChatRequest(conversation=_conversation(messages), **options)


def tokenize_request(text: Messages, model: str) -> TokenizeRequest:
    if isinstance(text, str):
        return TokenizeRequest(model=model, text=text)
    return TokenizeRequest(model=model, conversation=_conversation(text))
