"""python chat.py HOST:PORT QUESTION: prints the answer as it is generated."""

import os
import sys

import baton

target, question = sys.argv[1:]
sampling = baton.SamplingParams(temperature=0, max_tokens=64)

with baton.Client(target, api_key=os.environ.get("BATON_API_KEY")) as client:
    for delta in client.chat_stream(question, sampling=sampling):
        for choice in delta.choices:
            print(choice.text, end="", flush=True)
print()
