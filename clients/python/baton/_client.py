"""The blocking client."""

from collections.abc import Generator, Iterable
from typing import Self, Unpack

import grpc

from baton._connection import DEFAULT_TARGET, Tls, bearer, channel_options
from baton._requests import (
    Messages,
    Options,
    Prompt,
    chat_request,
    generate_request,
    tokenize_request,
)
from baton.v1.admin_pb2 import ClusterStatus, DrainRequest, GetStatusRequest
from baton.v1.admin_pb2_grpc import AdminStub
from baton.v1.inference_pb2 import Completion, DetokenizeRequest, ListModelsRequest, Model
from baton.v1.inference_pb2_grpc import InferenceStub


class Client:
    """One connection to a router, which threads may share. A failed call raises grpc.RpcError.

    A `timeout` is in seconds and covers the whole call. For a field that the methods leave out,
    use the stub: `client.inference.Generate(request, metadata=client.metadata)`.
    """

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self.metadata = bearer(api_key, "api_key")
        self.admin_metadata = bearer(admin_key, "admin_key")
        if tls is None:
            self.channel = grpc.insecure_channel(target, channel_options(tls))
        else:
            self.channel = grpc.secure_channel(target, tls.credentials(), channel_options(tls))
        self.inference = InferenceStub(self.channel)
        self.admin = AdminStub(self.channel)

    def close(self) -> None:
        """Cancels the calls that are still running."""
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Continues text or token ids."""
        request = generate_request(prompt, options)
        return self.inference.Generate(request, timeout=timeout, metadata=self.metadata)

    def generate_stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Yields deltas. Closing or dropping the generator cancels the request."""
        request = generate_request(prompt, options)
        call = self.inference.GenerateStream(request, timeout=timeout, metadata=self.metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        """Generates the assistant's turn."""
        request = chat_request(messages, options)
        return self.inference.Chat(request, timeout=timeout, metadata=self.metadata)

    def chat_stream(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Yields deltas. Closing or dropping the generator cancels the request."""
        request = chat_request(messages, options)
        call = self.inference.ChatStream(request, timeout=timeout, metadata=self.metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def tokenize(
        self, text: Messages, *, model: str = "", timeout: float | None = None
    ) -> list[int]:
        """The prompt that `generate` would make of a string, or `chat` of messages."""
        request = tokenize_request(text, model)
        reply = self.inference.Tokenize(request, timeout=timeout, metadata=self.metadata)
        return list(reply.token_ids)

    def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None
    ) -> str:
        request = DetokenizeRequest(model=model, token_ids=token_ids)
        reply = self.inference.Detokenize(request, timeout=timeout, metadata=self.metadata)
        return str(reply.text)

    def models(self, *, timeout: float | None = None) -> list[Model]:
        request = ListModelsRequest()
        reply = self.inference.ListModels(request, timeout=timeout, metadata=self.metadata)
        return list(reply.models)

    def status(self, *, timeout: float | None = None) -> ClusterStatus:
        """The workers as the router sees them. Presents the admin key."""
        request = GetStatusRequest()
        return self.admin.GetStatus(request, timeout=timeout, metadata=self.admin_metadata)

    def drain(self, worker: str, *, timeout: float | None = None) -> None:
        """Returns once the worker with this address or id has handed its requests on and gone."""
        request = DrainRequest(worker=worker)
        self.admin.Drain(request, timeout=timeout, metadata=self.admin_metadata)
