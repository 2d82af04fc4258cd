"""What PyTorch does with the same shapes. Run as a program, so that its memory goes when it ends.

python -m tests.bench.baselines checkpoint SHAPE_FOLDER OUT_FOLDER
python -m tests.bench.baselines graph SHAPE_FOLDER CONTEXT
python -m tests.bench.baselines generate MODEL_FOLDER DTYPE THREADS INPUT_LEN OUTPUT_LEN
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch.nn import functional

WEIGHT_STDDEV = 0.02


def read_shape(folder: Path) -> SimpleNamespace:
    shape = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
    shape.head_dim = shape.hidden_size // shape.num_attention_heads
    shape.kv_size = shape.num_key_value_heads * shape.head_dim
    return shape


def random_weight(*size: int) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=WEIGHT_STDDEV)


def random_shards(shape: SimpleNamespace) -> Iterator[dict[str, torch.Tensor]]:
    """The tensors of a Llama: those outside the layers, and then each layer's."""
    hidden, wide = shape.hidden_size, shape.intermediate_size
    gain = torch.ones(hidden, dtype=torch.bfloat16)
    ends = {"model.embed_tokens": random_weight(shape.vocab_size, hidden), "model.norm": gain}
    if not shape.tie_word_embeddings:
        ends["lm_head"] = random_weight(shape.vocab_size, hidden)
    yield ends
    for layer in range(shape.num_hidden_layers):
        modules = {
            "input_layernorm": gain.clone(),
            "post_attention_layernorm": gain.clone(),
            "self_attn.q_proj": random_weight(hidden, hidden),
            "self_attn.k_proj": random_weight(shape.kv_size, hidden),
            "self_attn.v_proj": random_weight(shape.kv_size, hidden),
            "self_attn.o_proj": random_weight(hidden, hidden),
            "mlp.gate_proj": random_weight(wide, hidden),
            "mlp.up_proj": random_weight(wide, hidden),
            "mlp.down_proj": random_weight(hidden, wide),
        }
        yield {f"model.layers.{layer}.{name}": tensor for name, tensor in modules.items()}


def write_checkpoint(shape_folder: Path, out: Path) -> None:
    torch.manual_seed(0)
    out.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for index, modules in enumerate(random_shards(read_shape(shape_folder))):
        file = f"model-{index:05}.safetensors"
        tensors = {f"{name}.weight": tensor.cpu() for name, tensor in modules.items()}
        save_file(tensors, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    index_json = json.dumps({"metadata": {}, "weight_map": weight_map})
    (out / "model.safetensors.index.json").write_text(index_json)
    shutil.copy(shape_folder / "config.json", out)  # Last, to mark the folder as complete.


def make_layer(shape: SimpleNamespace, context: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """One token through one layer, with merged projections and a contiguous cache."""
    hidden, heads, kv_heads = (
        shape.hidden_size,
        shape.num_attention_heads,
        shape.num_key_value_heads,
    )
    qkv = random_weight(hidden + 2 * shape.kv_size, hidden)
    output = random_weight(hidden, hidden)
    gate_up = random_weight(2 * shape.intermediate_size, hidden)
    down = random_weight(hidden, shape.intermediate_size)
    keys, values = random_weight(2, 1, kv_heads, context, shape.head_dim)
    cos, sin = random_weight(2, shape.head_dim)
    gain = torch.ones_like(output[0])

    def layer(x: torch.Tensor) -> torch.Tensor:
        projected = functional.linear(functional.rms_norm(x, (hidden,), gain), qkv)
        turning, value = projected.view(-1, shape.head_dim).split([heads + kv_heads, kv_heads])
        low, high = turning.chunk(2, dim=-1)
        query, key = (turning * cos + torch.cat([-high, low], dim=-1) * sin).split(
            [heads, kv_heads]
        )
        keys[0, :, -1] = key
        values[0, :, -1] = value
        grouped = query.view(1, kv_heads, -1, shape.head_dim)
        attended = functional.scaled_dot_product_attention(grouped, keys, values)
        x = x + functional.linear(attended.reshape(1, hidden), output)
        gate, up = functional.linear(functional.rms_norm(x, (hidden,), gain), gate_up).chunk(2, -1)
        return x + functional.linear(functional.silu(gate) * up, down)

    return layer


def graph_rate(shape: SimpleNamespace, context: int) -> float:
    """Tokens per second of a decode step replayed as a CUDA graph, with no server around it."""
    layers = [make_layer(shape, context) for _ in range(shape.num_hidden_layers)]
    head = random_weight(shape.vocab_size, shape.hidden_size)
    embedded = random_weight(1, shape.hidden_size)

    def step() -> torch.Tensor:
        x = embedded
        for layer in layers:
            x = layer(x)
        return functional.linear(functional.rms_norm(x, (shape.hidden_size,)), head).argmax()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    rates = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            graph.replay()
        torch.cuda.synchronize()
        rates.append(10 / (time.perf_counter() - start))
    return statistics.median(rates)


class TokenClock:
    """A streamer for `generate` that notes when the prompt, and then each token, arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_rate(folder: Path, dtype: str, threads: int, input_len: int, output_len: int) -> float:
    """Tokens per second after the first, from transformers on the CPU."""
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    prompt = torch.randint(model.config.vocab_size, (1, input_len))
    for length in (4, output_len):  # The first run warms up.
        clock = TokenClock()
        model.generate(
            prompt, do_sample=False, min_new_tokens=length, max_new_tokens=length, streamer=clock
        )
    return (output_len - 1) / (clock.times[-1] - clock.times[1])


def main() -> None:
    torch.set_grad_enabled(False)
    match sys.argv[1:]:
        case ["checkpoint", shape, out]:
            write_checkpoint(Path(shape), Path(out))
        case ["graph", shape, context]:
            print(graph_rate(read_shape(Path(shape)), int(context)))
        case ["generate", folder, dtype, *sizes]:
            print(generate_rate(Path(folder), dtype, *map(int, sizes)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
