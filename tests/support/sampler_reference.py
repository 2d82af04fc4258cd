"""What a request's samplers do to a row of logits, in double precision and with full sorts.

The stages that transformers has are its own. The others follow docs/sampling.md word for word.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from tests.support.streams import Json

DEFAULT_ORDER = [
    "dry",
    "penalties",
    "no_repeat_ngram",
    "temperature",
    "top_nsigma",
    "top_p_top_k",
    "top_a",
    "min_p",
    "tfs",
    "eta_cutoff",
    "epsilon_cutoff",
    "typical_p",
    "quadratic",
    "xtc",
]
_XTC_COIN = 1 << 32


def _split_mix(key: int, indices: np.ndarray) -> np.ndarray:
    bits = np.uint64(key) + (indices.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> 31))


def _uniforms(seed: int, choice: int, position: int, indices: np.ndarray) -> np.ndarray:
    """The random numbers that a seed promises."""
    for index in (0, choice, position):
        seed = int(_split_mix(seed, np.array([index]))[0])
    return np.asarray(((_split_mix(seed, indices) >> 32) + 0.5) / 2**32)


def _entropy(logits: Tensor) -> float:
    return float(torch.special.entr(logits.softmax(0)).sum())


def _drop(logits: Tensor, dropped: Tensor) -> Tensor:
    return logits.masked_fill(dropped, -math.inf)


@dataclass
class Row:
    """One draw of a request whose prompt is token ids, and whose tokens below 256 are bytes."""

    request: Json
    output: Sequence[int] = ()
    excludes_top_choices: bool = False  # How XTC's coin fell.

    def process(self, logits: Tensor) -> Tensor:
        logits = logits.double().clone()
        for token, bias in self.request.get("logit_bias", {}).items():
            logits[int(token)] += bias
        tokens = torch.arange(len(logits))
        if allowed := self.request.get("allowed_token_ids"):
            logits = _drop(logits, ~torch.isin(tokens, torch.tensor(allowed)))
        logits[self.request.get("custom_token_bans", [])] = -math.inf
        if len(self.output) < self.request.get("min_tokens", 0):
            logits[self.request["stop_token_ids"]] = -math.inf
        order = DEFAULT_ORDER
        if self.request.get("temperature_last"):
            order = sorted(order, key=lambda name: name == "temperature")
        for name in self.request.get("sampler_priority", order):
            logits = getattr(self, f"_{name}")(logits)
        return logits

    @property
    def _tokens(self) -> list[int]:
        return [*self.request["prompt"], *self.output]

    def _library(
        self, name: str, make: Callable[..., hf.LogitsProcessor], logits: Tensor
    ) -> Tensor:
        if name not in self.request:
            return logits
        processor: Callable[..., Tensor] = make(self.request[name])
        return processor(torch.tensor([self._tokens]), logits[None])[0]

    def _dry(self, logits: Tensor) -> Tensor:
        tokens = self._tokens[-self.request.get("dry_range", 0) :]
        breakers = {ord(text) for text in self.request.get("dry_sequence_breakers", '\n:"*')}
        allowed = self.request.get("dry_allowed_length", 2)
        growth = {}
        for length in range(allowed, min(len(tokens), 101)):
            suffix = tokens[-length:]
            for end in range(length, len(tokens)):
                if tokens[end - length : end] == suffix and not breakers & {*suffix, tokens[end]}:
                    growth[tokens[end]] = self.request.get("dry_base", 1.75) ** (length - allowed)
        for token, factor in growth.items():
            logits[token] -= self.request.get("dry_multiplier", 0) * factor
        return logits

    def _penalties(self, logits: Tensor) -> Tensor:
        logits = self._library("repetition_penalty", hf.RepetitionPenaltyLogitsProcessor, logits)
        for token, count in Counter(self.output).items():
            logits[token] -= self.request.get("frequency_penalty", 0) * count
            logits[token] -= self.request.get("presence_penalty", 0)
        return logits

    def _no_repeat_ngram(self, logits: Tensor) -> Tensor:
        return self._library("no_repeat_ngram_size", hf.NoRepeatNGramLogitsProcessor, logits)

    def _temperature(self, logits: Tensor) -> Tensor:
        if self.request.get("temperature") == 0:
            return _drop(logits, torch.arange(len(logits)) != logits.argmax())
        if "dynatemp_max" not in self.request:
            return self._library("temperature", hf.TemperatureLogitsWarper, logits)
        low, high = self.request["dynatemp_min"], self.request["dynatemp_max"]
        flatness = _entropy(logits) / math.log(int(logits.isfinite().sum()))
        return logits / float(low + (high - low) * flatness ** self.request["dynatemp_exponent"])

    def _top_nsigma(self, logits: Tensor) -> Tensor:
        if "nsigma" not in self.request:
            return logits
        spread = logits[logits.isfinite()].std()
        return _drop(logits, logits < logits.max() - self.request["nsigma"] * spread)

    def _top_p_top_k(self, logits: Tensor) -> Tensor:
        logits = self._library("top_k", hf.TopKLogitsWarper, logits)
        return self._library("top_p", hf.TopPLogitsWarper, logits)

    def _top_a(self, logits: Tensor) -> Tensor:
        chances = logits.softmax(0)
        return _drop(logits, chances < self.request.get("top_a", 0) * chances.max() ** 2)

    def _min_p(self, logits: Tensor) -> Tensor:
        return self._library("min_p", hf.MinPLogitsWarper, logits)

    def _tfs(self, logits: Tensor) -> Tensor:
        if "tfs" not in self.request:
            return logits
        chances, tokens = logits.softmax(0).sort(descending=True)
        bends = chances.diff().diff().abs()
        beyond = bends.cumsum(0) / bends.sum() > self.request["tfs"]
        logits[tokens[1:-1][beyond]] = logits[tokens[-1]] = -math.inf
        return logits

    def _eta_cutoff(self, logits: Tensor) -> Tensor:
        return self._library("eta_cutoff", hf.EtaLogitsWarper, logits)

    def _epsilon_cutoff(self, logits: Tensor) -> Tensor:
        return self._library("epsilon_cutoff", hf.EpsilonLogitsWarper, logits)

    def _typical_p(self, logits: Tensor) -> Tensor:
        return self._library("typical_p", hf.TypicalLogitsWarper, logits)

    def _quadratic(self, logits: Tensor) -> Tensor:
        if "smoothing_factor" not in self.request:
            return logits
        f, c = self.request["smoothing_factor"], self.request.get("smoothing_curve", 1)
        d = logits - logits.max()
        smoothed = logits.max() - f * (3 - c) / 2 * d**2 + f * (c - 1) / 2 * d**3
        return _drop(smoothed, logits.isinf())

    def _xtc(self, logits: Tensor) -> Tensor:
        if not self.excludes_top_choices:
            return logits
        likely = logits.softmax(0) >= self.request.get("xtc_threshold", 0.1)
        return _drop(logits, logits > logits[likely].min()) if likely.any() else logits


def generate(logits: Tensor, request: Json, choice: int) -> list[int]:
    """The output of a seeded request without skew, from a model whose logits never change."""
    output: list[int] = []
    mu = 2 * request.get("mirostat_tau", 0)
    while len(output) < request["max_tokens"]:
        draw = (request["seed"], choice, len(request["prompt"]) + len(output))
        coin = _uniforms(*draw, np.array([_XTC_COIN]))[0]
        row = Row(request, output, coin < request.get("xtc_probability", 0)).process(logits)
        surprises = -row.log_softmax(0) / math.log(2)
        if request.get("mirostat_mode"):
            row = _drop(row, surprises > max(mu, float(surprises.min())))
        kept = row.isfinite().nonzero()[:, 0].numpy()
        noise = -np.log(-np.log1p(-_uniforms(*draw, kept)))
        output.append(int(kept[np.argmax(row.numpy()[kept] + noise)]))
        if request.get("mirostat_mode"):
            mu -= request["mirostat_eta"] * (float(surprises[output[-1]]) - request["mirostat_tau"])
        if output[-1] in request.get("stop_token_ids", []):
            break
    return output


def distribution(logits: Tensor, request: Json) -> Tensor:
    """The chance of each first token, without mirostat."""
    total = torch.zeros(len(logits), dtype=torch.float64)
    heads = request.get("xtc_probability", 0)
    for excludes, weight in ((True, heads), (False, 1 - heads)):
        row = Row(request, (), excludes).process(logits)
        chances, tokens = row.softmax(0).sort(descending=True)
        skewed = chances.cumsum(0) ** math.exp(request.get("skew", 0))
        total[tokens] += weight * skewed.diff(prepend=torch.zeros(1))
    return total
