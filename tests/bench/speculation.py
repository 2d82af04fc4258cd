"""One stream with and without speculative decoding, on tasks that quote, edit and invent."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import CHAT_MODEL, Argument, Server, find_model, serve

PASSAGE = (
    "The lighthouse stands on a rock two miles from the harbour. It was built in 1871, after three "
    "ships were lost in a single winter. The first keeper lived there with his family for nineteen "
    "years, and rowed to the village every Saturday for bread, oil and letters. In 1932 the lamp "
    "was changed from oil to electricity, and a fog horn was added on the northern side. The last "
    "keeper left in 1988. Today the light is run by a computer, and the old house is a museum that "
    "opens from May to September. Visitors arrive by boat, and must leave before the evening tide."
)
CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.discount is not None:
            price = price * (1 - order.discount)
        totals[order.customer] = totals.get(order.customer, 0) + price
    ranking = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranking[:10]:
        print(f"{customer}: {total:.2f}")
    return ranking
"""
TASKS = {
    "quote": f"Repeat the following text exactly, word for word.\n\n{PASSAGE}",
    "edit": f"Rename the function to report, and print the whole code.\n\n```python\n{CODE}```",
    "invent": "Write a story about a fox who learns to sail.",
}
MAX_TOKENS = 128


@dataclass(frozen=True)
class Run:
    text: str
    tokens_per_second: float  # From the request to the end, with the prompt already cached.
    drafted: float
    accepted: float


def run_task(server: Server, prompt: str) -> Run:
    def counts() -> list[float]:
        kinds = ("draft", "accepted")
        return [server.metric(f"baton_spec_decode_num_{kind}_tokens_total") for kind in kinds]

    messages = [{"role": "user", "content": prompt}]
    request = {"messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
    before, start = counts(), time.perf_counter()
    reply = server.http.post("/v1/chat/completions", json=request).raise_for_status().json()
    rate = reply["usage"]["completion_tokens"] / (time.perf_counter() - start)
    drafted, accepted = (now - then for now, then in zip(counts(), before, strict=True))
    return Run(reply["choices"][0]["message"]["content"], rate, drafted, accepted)


def median(runs: Sequence[Run]) -> Run:
    return sorted(runs, key=lambda run: run.tokens_per_second)[len(runs) // 2]


def report(name: str, plain: Server, speculating: Server, rounds: int) -> None:
    for task, prompt in TASKS.items():
        # In turns, so that other load on the host slows both. The first round fills the caches.
        pairs = [
            (run_task(plain, prompt), run_task(speculating, prompt)) for _ in range(1 + rounds)
        ]
        base, run = (median(runs[1:]) for runs in zip(*pairs, strict=True))
        print(
            f"speculation, {name}, {task}: {run.tokens_per_second:.1f} tok/s against "
            f"{base.tokens_per_second:.1f}, {run.tokens_per_second / base.tokens_per_second:.2f}x; "
            f"{run.accepted:.0f} of {run.drafted:.0f} accepted; "
            f"{'the same' if run.text == base.text else 'another'} text",
            flush=True,
        )


def compare(
    model: Path, draft_model: Path | None = None, flags: Sequence[Argument] = (), rounds: int = 3
) -> None:
    methods = {"ngram": {"method": "ngram"}}
    if draft_model:
        methods["draft model"] = {"model": str(draft_model)}
    flags = ("--max-model-len", 1024, "--kv-cache-tokens", 4096, *flags)
    with serve(model, *flags) as plain:
        for name, method in methods.items():
            config = json.dumps(method | {"num_speculative_tokens": 7})
            with serve(model, *flags, "--speculative-config", config) as speculating:
                report(name, plain, speculating, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `baton serve`.")
    parser.add_argument("--model", type=Path, help=f"a folder; by default that of {CHAT_MODEL}")
    parser.add_argument("--draft-model", type=Path, help="a folder")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    model = arguments.model or find_model(CHAT_MODEL)
    compare(model, arguments.draft_model, flags, arguments.rounds)


if __name__ == "__main__":
    main()
