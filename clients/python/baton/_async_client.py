"""The asyncio client."""

from collections.abc import AsyncGenerator, Iterable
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


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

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
            self.channel = grpc.aio.insecure_channel(target, channel_options(tls))
        else:
            self.channel = grpc.aio.secure_channel(target, tls.credentials(), channel_options(tls))
        self.inference = InferenceStub(self.channel)
        self.admin = AdminStub(self.channel)

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        request = generate_request(prompt, options)
        return await self.inference.Generate(request, timeout=timeout, metadata=self.metadata)

    async def generate_stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        request = generate_request(prompt, options)
        call = self.inference.GenerateStream(request, timeout=timeout, metadata=self.metadata)
        try:
            async for delta in call:
                yield delta
        finally:
            call.cancel()

    async def chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        request = chat_request(messages, options)
        return await self.inference.Chat(request, timeout=timeout, metadata=self.metadata)

    async def chat_stream(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        request = chat_request(messages, options)
        call = self.inference.ChatStream(request, timeout=timeout, metadata=self.metadata)
        try:
            async for delta in call:
                yield delta
        finally:
            call.cancel()

    async def tokenize(
        self, text: Messages, *, model: str = "", timeout: float | None = None
    ) -> list[int]:
        request = tokenize_request(text, model)
        reply = await self.inference.Tokenize(request, timeout=timeout, metadata=self.metadata)
        return list(reply.token_ids)

    async def detokenize(
        self, token_ids: Iterable[int], *, model: str = "", timeout: float | None = None
    ) -> str:
        request = DetokenizeRequest(model=model, token_ids=token_ids)
        reply = await self.inference.Detokenize(request, timeout=timeout, metadata=self.metadata)
        return str(reply.text)

    async def models(self, *, timeout: float | None = None) -> list[Model]:
        request = ListModelsRequest()
        reply = await self.inference.ListModels(request, timeout=timeout, metadata=self.metadata)
        return list(reply.models)

    async def status(self, *, timeout: float | None = None) -> ClusterStatus:
        request = GetStatusRequest()
        return await self.admin.GetStatus(request, timeout=timeout, metadata=self.admin_metadata)

    async def drain(self, worker: str, *, timeout: float | None = None) -> None:
        request = DrainRequest(worker=worker)
        await self.admin.Drain(request, timeout=timeout, metadata=self.admin_metadata)
