"""python concurrent_chat.py HOST:PORT QUESTION...: asks all at once, over one connection."""

import asyncio
import os
import sys

import baton


async def main(target: str, *questions: str) -> None:
    sampling = baton.SamplingParams(temperature=0, max_tokens=64)
    async with baton.AsyncClient(target, api_key=os.environ.get("BATON_API_KEY")) as client:
        calls = (client.chat(question, sampling=sampling) for question in questions)
        for reply in await asyncio.gather(*calls):
            print(reply.choices[0].text)


asyncio.run(main(*sys.argv[1:]))
