"""Compares Baton's logprobs with those of transformers, fed the tokens that Baton chose."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.support.server import Server, device, find_model

ON_CPU = device() == "cpu"
CPU_TOLERANCE = 1e-3
# Baton may be off by this many times what transformers is when it rounds to the same precision.
ROUNDING_ALLOWANCE = 2

NUM_NEW_TOKENS = 32
NUM_TOP_LOGPROBS = 5

PASSAGE = (
    "The lighthouse stood on a ledge of granite, three miles from the nearest harbour. Every "
    "evening the keeper climbed its 114 steps, wiped the salt from the glass, and wrote the state "
    "of the weather in a green book. In the winter of 1887 the supply boat failed to come for nine "
    "weeks, and he lived on biscuit, limpets and rain water. He later told a newspaper that hunger "
    "had troubled him less than the silence, because the gulls had gone south and his clock had "
    "stopped. When the boat arrived at last, the crew found the lamp burning, the brass polished, "
    "and the keeper asleep at his table. The inspector, who was not a man given to praise, read "
    "the green book from cover to cover and then asked him a single question: why had he never "
    "raised the flag that would have called for help? The keeper thought for a while and said that"
)

transformers.logging.disable_progress_bar()
if num_workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // int(num_workers)))

type Tokens = tuple[int, ...]


def find_real_model(repo_id: str) -> Path:
    if ON_CPU:
        return find_model(repo_id)
    # A GPU host may have no network.
    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        try:
            folder = find_model(repo_id)
        except OSError:
            pytest.skip(f"{repo_id} is neither in the Hugging Face cache nor in BATON_TEST_MODELS")
    return folder


@dataclass(frozen=True)
class Run:
    """One greedy completion."""

    prompt: Tokens
    tokens: Tokens
    # For each token: its own logprob and those of the best alternatives, by token id.
    logprobs: list[dict[int, float]]
    cached_tokens: int

    def after(self, count: int) -> "Run":
        """The rest of this run, as if its first `count` tokens had been part of the prompt."""
        prompt = self.prompt + self.tokens[:count]
        return replace(
            self, prompt=prompt, tokens=self.tokens[count:], logprobs=self.logprobs[count:]
        )


def complete(server: Server, prompt: Tokens, max_tokens: int = NUM_NEW_TOKENS) -> Run:
    request = {
        "model": server.model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logprobs": NUM_TOP_LOGPROBS,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    reply = server.http.post("/v1/completions", json=request).raise_for_status().json()
    (choice,) = reply["choices"]
    tokens = tuple(choice["token_ids"])
    logprobs = [
        {int(name.removeprefix("token_id:")): value for name, value in top.items()}
        for top in choice["logprobs"]["top_logprobs"]
    ]
    assert [len(top) for top in logprobs] == [NUM_TOP_LOGPROBS] * max_tokens
    own_logprobs = [top[token] for top, token in zip(logprobs, tokens, strict=True)]
    assert own_logprobs == choice["logprobs"]["token_logprobs"]
    return Run(prompt, tokens, logprobs, reply["usage"]["prompt_tokens_details"]["cached_tokens"])


def load_reference(folder: Path, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """Loading in `dtype`, unlike casting to it, leaves the RoPE frequencies exact."""
    # The default attention passes over Gemma 2's cap on the scores.
    is_capped = transformers.AutoConfig.from_pretrained(folder).model_type == "gemma2"
    reference: transformers.PreTrainedModel
    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager" if is_capped else None,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return reference


def reference_logprobs(reference: transformers.PreTrainedModel, runs: list[Run]) -> torch.Tensor:
    """[all the runs' tokens, vocabulary]"""
    logits = []
    for run in runs:
        inputs = torch.tensor([run.prompt + run.tokens[:-1]], device=reference.device)
        with torch.inference_mode():
            logits.append(reference(inputs, logits_to_keep=len(run.tokens)).logits[0])
    return torch.cat(logits).float().log_softmax(-1).cpu()


@dataclass(frozen=True)
class Errors:
    """The worst cases in some runs, in nats."""

    baton: float  # Of the logprobs that it reported.
    transformers: float  # Of the same logprobs, when it rounds as Baton does.
    shortfall: float  # How far a reported token is below the reference's token of that rank.
    greedy_shortfall: float  # The same for the chosen tokens alone.


def compare(runs: list[Run], exact: torch.Tensor, rounded: torch.Tensor) -> Errors:
    """`exact` and `rounded` are from reference_logprobs."""
    ids = torch.tensor([list(top) for run in runs for top in run.logprobs])
    values = torch.tensor([list(top.values()) for run in runs for top in run.logprobs])
    chosen = torch.tensor([[token] for run in runs for token in run.tokens])
    expected = exact.gather(1, ids)
    best = exact.topk(NUM_TOP_LOGPROBS).values
    return Errors(
        baton=(values - expected).abs().max().item(),
        transformers=(rounded.gather(1, ids) - expected).abs().max().item(),
        shortfall=(best - expected.sort(descending=True).values).max().item(),
        greedy_shortfall=(best[:, :1] - exact.gather(1, chosen)).max().item(),
    )
