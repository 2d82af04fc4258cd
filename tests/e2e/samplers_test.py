"""Every sampler against a reference, on a model whose logits are known exactly on any device."""

from collections import Counter

import pytest
import torch
from safetensors.torch import save_file

from tests.support import sampler_reference as reference
from tests.support.cluster import kill, small_worker, start_cluster, terminate, write_random_model
from tests.support.server import serve, write_dummy_model
from tests.support.streams import (
    EVERY_SAMPLER,
    assert_as_undisturbed,
    random_tokens,
    running,
    sampled,
)

VOCAB_SIZE = 20011
WIDTH = 128
# A dozen bytes hold most of the mass, so that a cut in the wrong place changes many draws.
CONTENDERS = b"abcdefgh:*jk"
PEAKS = [13.9, 13.5, 13.4, 12.8, 12.7, 12.3, 11.6, 11.5, 13.1, 11.1, 10.4, 9.2]
PROMPT = list(b"hab:dab*ecab:fgcab:cdeabcdfabcgab")
# With these a draw is almost uniform over the tokens kept, which shows a cut deep in the tail.
FLAT = {
    "temperature": 1000.0,
    "temperature_last": True,
    "custom_token_bans": list(CONTENDERS),
}


@pytest.fixture(scope="module")
def head():
    """The hidden state is all ones, so a token's logit is the sum of its row."""
    values = 1.5 * torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    values[list(CONTENDERS)] = torch.tensor(PEAKS)
    weight = torch.zeros(VOCAB_SIZE, WIDTH, dtype=torch.bfloat16)
    for column in range(3):
        weight[:, column] = values - weight.float().sum(1)
    return weight


@pytest.fixture(scope="module")
def logits(head):
    return head.double().sum(1)


@pytest.fixture(scope="module")
def server(head, tmp_path_factory):
    sizes = {"vocab_size": VOCAB_SIZE, "intermediate_size": WIDTH, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("constant")
    write_dummy_model(folder, **sizes, num_hidden_layers=1, rms_norm_eps=1e-12)
    tensors = {"lm_head": head, "model.embed_tokens": torch.ones_like(head)}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}"] = torch.ones(WIDTH)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj"] = torch.zeros(WIDTH, WIDTH)
    weights = {f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors")
    with serve(folder, "--kv-cache-tokens", 16384, "--max-num-seqs", 16) as server:
        yield server


def outputs(server, request):
    reply = server.http.post("/v1/completions", json=request | {"return_token_ids": True})
    assert reply.is_success, reply.text
    return [choice["token_ids"] for choice in reply.json()["choices"]]


@pytest.mark.parametrize(
    ("fields", "baseline"),
    [
        ({"custom_token_bans": list(b"a:")}, {}),
        ({"allowed_token_ids": [*b"hjk", VOCAB_SIZE - 1], "custom_token_bans": [104]}, {}),
        ({"min_tokens": 9}, {"stop_token_ids": list(b"ab")}),
        ({"dry_multiplier": 1.5}, {}),
        ({"dry_allowed_length": 1, "dry_base": 3.0}, {"dry_multiplier": 0.7}),
        ({"dry_range": 6}, {"dry_multiplier": 4.0, "dry_allowed_length": 1}),
        ({"dry_sequence_breakers": []}, {"dry_multiplier": 4.0}),
        ({"dry_sequence_breakers": ["b"]}, {"dry_multiplier": 4.0, "dry_allowed_length": 1}),
        ({"no_repeat_ngram_size": 1}, {}),
        ({"no_repeat_ngram_size": 3}, {"temperature": 0}),
        ({"dynatemp_min": 0.2, "dynatemp_max": 9.0, "dynatemp_exponent": 2.0}, {}),
        ({"nsigma": 0.9}, {}),
        ({"nsigma": 3.0}, FLAT),
        ({"top_a": 1.8}, {}),
        ({"top_a": 30.0}, FLAT),
        ({"tfs": 0.7}, {}),
        ({"tfs": 0.7}, {"top_k": 8}),
        ({"tfs": 0.9}, FLAT),
        ({"eta_cutoff": 0.2}, {}),
        ({"eta_cutoff": 0.3}, FLAT),
        ({"epsilon_cutoff": 0.06}, {}),
        ({"typical_p": 0.5}, {}),
        ({"typical_p": 0.3}, FLAT),
        ({"top_k": 3000, "top_p": 0.6}, FLAT),
        ({"min_p": 0.02}, FLAT),
        ({"smoothing_factor": 0.15}, {}),
        ({"smoothing_curve": 2.5}, {"smoothing_factor": 0.1}),
        ({"xtc_probability": 0.5}, {}),
        ({"xtc_threshold": 0.03}, {"xtc_probability": 1.0}),
        ({"mirostat_mode": 2}, {"mirostat_tau": 2.5, "mirostat_eta": 0.6}),
        ({"temperature_last": True}, {"temperature": 3.0, "min_p": 0.2}),
        ({"logit_bias": {"107": 4.5, "97": -2}}, {"top_a": 0.1}),
        (EVERY_SAMPLER, {}),
        ({"sampler_priority": reference.DEFAULT_ORDER[::-1]}, EVERY_SAMPLER),
    ],
    ids=lambda fields: "+".join(list(fields)[:2]),
)
def test_draws_are_those_of_the_reference(server, logits, fields, baseline):
    without = {"prompt": PROMPT, "max_tokens": 12, "n": 3, "seed": 5} | baseline
    request = without | fields
    expected = [reference.generate(logits, request, choice) for choice in range(3)]
    assert outputs(server, request) == expected
    # Otherwise the case would pass with the fields ignored.
    assert any(reference.generate(logits, without, i) != expected[i] for i in range(3))


@pytest.mark.parametrize(
    "fields",
    [
        {"skew": 0.9, "top_k": 10},
        {"xtc_probability": 0.3, "min_p": 0.05},
        {"typical_p": 0.8, "smoothing_factor": 0.4, "skew": 0.3},
    ],
    ids="+".join,
)
def test_draws_follow_the_distribution(server, logits, fields):
    request = {"prompt": PROMPT, "max_tokens": 64, "n": 32, "seed": 11} | fields
    counts = Counter(token for output in outputs(server, request) for token in output)
    expected = reference.distribution(logits, request) * counts.total()
    possible = (expected > 1e-6).nonzero()[:, 0].tolist()
    assert set(counts) <= set(possible)
    chi_square = sum((counts[token] - expected[token]) ** 2 / expected[token] for token in possible)
    assert torch.special.gammaincc(torch.tensor((len(possible) - 1) / 2), chi_square / 2) > 0.001


def test_stages_go_by_number_or_by_name_in_any_case(server):
    request = {"prompt": PROMPT, "seed": 5, "temperature": 3.0, "min_p": 0.2}
    order = [7, 6, 8, 9, 0, 1, "MIN_P", 3, 10, 11, 4, 12, 13, "5"]
    by_order = outputs(server, request | {"sampler_order": order})
    assert by_order == outputs(server, request | {"temperature_last": True})
    assert by_order != outputs(server, request)


def test_ngrams_are_repeated_when_nothing_else_is_allowed(server):
    request = {"prompt": PROMPT, "allowed_token_ids": [97], "no_repeat_ngram_size": 1}
    assert outputs(server, request | {"max_tokens": 3}) == [[97, 97, 97]]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"tfs": 1.5}, "tfs must be between 0 and 1"),
        ({"skew": -1}, "skew must be a number of at least 0"),
        ({"typical_p": "high"}, "typical_p must be a number"),
        ({"dry_multiplier": 1, "dry_base": 0.5}, "dry_base"),
        ({"dry_multiplier": 1, "dry_sequence_breakers": [""]}, "dry_sequence_breakers"),
        ({"dynatemp_min": 2, "dynatemp_max": 1}, "more than dynatemp_max"),
        ({"mirostat_mode": 1}, "mirostat_mode must be 0 or 2"),
        ({"sampler_priority": ["dry"]}, "has top_p_top_k 0 times"),
        ({"sampler_priority": [*range(14), 3]}, "has tfs 2 times"),
        ({"sampler_priority": ["beam"]}, 'unknown stage "beam"'),
        ({"custom_token_bans": [VOCAB_SIZE]}, "custom_token_bans has token id"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids has token id"),
        ({"allowed_token_ids": [5], "custom_token_bans": [5]}, "leave no token"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "leave no token"),
        ({"allowed_token_ids": [5] * 40000, "n": 128}, "times n must be at most"),
        ({"min_tokens": 17}, "min_tokens must be between 0 and 16"),
    ],
)
def test_a_bad_value_is_refused_by_name(server, fields, error):
    reply = server.http.post("/v1/completions", json={"prompt": PROMPT} | fields)
    assert reply.status_code == 400
    assert error in reply.json()["error"]["message"]


def test_every_sampler_survives_a_move_and_a_crash(tmp_path):
    worker = small_worker(write_random_model(tmp_path, seed=1))
    # The model is nearly flat. Among 200 tokens, mirostat has to cut some to reach 5 bits.
    fields = {"mirostat_tau": 5.0, "tfs": 1.0, "dynatemp_max": 1.0, "skew": 0.1}
    request = sampled(random_tokens(50, seed=0), None) | EVERY_SAMPLER | fields
    with start_cluster([worker] * 3, num_started=1) as cluster:
        with running(cluster.router, [request]) as (stream,):
            for index, end in enumerate((terminate, kill)):
                stream.wait_for_tokens(40)
                cluster.start_workers(index + 1)
                end(cluster.workers[index])
            stream.wait_for_tokens(40)
        assert cluster.handoffs(kind="drain", result="moved") == 1
        assert cluster.failovers() == 1
        assert_as_undisturbed(cluster.router, stream)
