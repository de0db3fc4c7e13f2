"""Seeded models through random pairs of formats: the bytes do not depend on how the work is divided."""

import random

import pytest
import torch
import transformers as hf

import quantkit
from quantkit.executor import devices
from tests.support import gguf_models, oracles, tiny
from tests.support.random_weights import matrix

pytestmark = pytest.mark.slow

# The most that a format may add to the relative error of any one tensor.
SAFETENSORS = {"bf16": 0.004, "fp16": 0.004, "fp32": 0, **dict.fromkeys(tiny.QUANTIZED, 0.0625)}
GGUF = {"gguf:f16": 0.004, "gguf:q8_0": 0.02, "gguf:q6_k": 0.05, "gguf:q5_1": 0.1, "gguf:q4_k_m": 0.15}
GGUF |= {"gguf:iq4_xs": 0.15, "gguf:q3_k_s": 0.25}
KINDS = ["llama", "qwen3moe", "stacked", "llama4", "deepseek3", "qwen35", "gemma3", "phi3"]


def model(rng, kind, folder):
    """Built by transformers, so that it agrees with its config. "stacked" and "llama4" keep their experts in stacks."""
    sizes = {"hidden_size": rng.choice([96, 128, 160, 256]), "vocab_size": rng.randint(270, 330)}
    sizes |= {"intermediate_size": rng.choice([32, 80, 130, 256]), "head_dim": 64}
    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": rng.choice([32, 48, 128])}
    if kind == "llama4":
        config = hf.Llama4TextConfig(**oracles.TEXT | sizes, intermediate_size_mlp=128, num_local_experts=3)
    elif kind in ("qwen3moe", "stacked"):
        config = gguf_models.config_of("qwen3moe", **sizes, **experts, num_experts=rng.randint(2, 5))
    else:
        sizes = {key: size for key, size in sizes.items() if key != "head_dim" or kind == "llama"}
        config = gguf_models.config_of(kind, **sizes, **(experts if kind == "deepseek3" else {}))
    built = hf.AutoModelForCausalLM.from_config(config).to(rng.choice([torch.bfloat16, torch.float16, torch.float32]))
    for name, parameter in built.named_parameters():
        rows = parameter.data.view(-1, parameter.shape[-1])
        rows.copy_(matrix(rng, rows.shape) if parameter.ndim > 1 else tiny.randn(*rows.shape))
        rows[:, [0, -1]] = 0.5  # so that no matrix, or half of a stack, is all of values that round to zero
        if "experts" in name and parameter.ndim == 3:
            parameter.data[1] = 0
    built.save_pretrained(folder, max_shard_size=rng.choice(["300kB", "1GB"]), save_original_format=kind != "stacked")
    return folder


@pytest.fixture(autouse=True)
def one_thread():
    with devices.one_thread_per_operation():
        yield


@pytest.fixture
def divided(convert, monkeypatch):
    def run(source, to, workers, band_elements, **arguments):
        monkeypatch.setattr(devices, "_open_cpu", lambda: devices.Device("cpu", "CPU", "torch", workers, band_elements))
        return convert(source, to, device="cpu", **arguments)

    return run


@pytest.mark.parametrize("seed", range(16))
def test_any_pair_of_formats(seed, tmp_path, divided):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    source = original = model(rng, kind, tmp_path / "model")
    stacks = [name for name in tiny.load(source) if name.endswith("experts.gate_up_proj")]
    assert bool(stacks) == (kind in ("stacked", "llama4"))
    allowed = 0
    for _ in range(2):
        to, bound = rng.choice(list((GGUF if kind != "llama4" and rng.random() < 0.4 else SAFETENSORS).items()))
        shards = {"max_shard_size": rng.choice([None, rng.randint(50_000, 900_000)])}
        whole, expected = divided(source, to, 1, 1 << 30, **shards)
        budget = int(10 ** rng.uniform(5.3, 7))
        cut, report = divided(source, to, rng.randint(2, 9), rng.randint(3000, 50_000), max_memory=budget, **shards)
        assert tiny.files_of(cut) == tiny.files_of(whole), (to, budget)
        assert report.tensor_errors == pytest.approx(expected.tensor_errors, rel=1e-3)

        source, allowed = cut, allowed + bound
        errors = {each.name: each.relative_error for each in quantkit.diff(original, cut, device="cpu").tensors}
        assert max(errors.values()) <= allowed + 0.004, to  # what stays unquantized may go to the model's 16 bits
        assert not any(error for name, error in errors.items() if ".experts.1." in name)
