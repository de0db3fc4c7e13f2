"""The runner on a GPU against its float32 reference on the CPU."""

import pytest
import torch
import transformers as hf

import quantkit
from tests.support import language, oracles, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# 512 columns suit torch's block-scaled matmul. The 1408 of down_proj do not, so both kinds of kernel run.
SMALL = oracles.TEXT | {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4, "num_attention_heads": 8}
CONFIGS = {
    "dense": lambda: hf.LlamaConfig(**SMALL),
    "moe": lambda: hf.DeepseekV3Config(**oracles.MLA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, q_lora_rank=128),
}


@pytest.fixture(scope="module", params=CONFIGS)
def small(request, tmp_path_factory):
    return language.train(tmp_path_factory.mktemp("small"), CONFIGS[request.param](), 400, 32, 256, "cuda")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "held-out.txt").write_text(language.HELD_OUT_TEXT, "utf-8")
    return tmp_path / "held-out.txt"


@pytest.fixture
def scored(text):
    return lambda folder, device, **options: quantkit.perplexity(
        folder, text=text, context=256, device=device, **options
    )


@pytest.mark.parametrize("to", tiny.FORMATS)
def test_every_format_scores_as_on_the_cpu(small, convert, scored, to):
    folder, _ = convert(small, to)
    cpu, gpu, streamed = scored(folder, "cpu"), scored(folder, "cuda"), scored(folder, "cuda", max_memory="60MB")
    print(f"{to}: CPU {cpu.perplexity:.4f}, GPU {gpu.perplexity:.4f}, streamed {streamed.perplexity:.4f}", gpu.products)
    assert cpu.perplexity < 6  # a random guess would score 320
    assert gpu.perplexity == pytest.approx(cpu.perplexity, rel=0.005)
    assert streamed.perplexity == pytest.approx(gpu.perplexity, rel=0.002)
    assert "decoded" not in gpu.products
    assert bool(gpu.products) == (to in tiny.QUANTIZED)


@pytest.mark.parametrize("to", ["gguf:bf16", "gguf:q8_0", "gguf:q4_k_m", "gguf:iq4_xs"])
def test_gguf_scores_as_on_the_cpu(small, convert, scored, to):
    """The file is written on the GPU, whose wider scale search must leave no more error than the CPU's."""
    (folder, on_gpu), (_, on_cpu) = (convert(small, to, device=device) for device in ("cuda", "cpu"))
    assert on_gpu.relative_error <= on_cpu.relative_error * 1.001
    cpu, gpu = scored(folder, "cpu"), scored(folder, "cuda")
    print(f"{to}: CPU {cpu.perplexity:.4f}, GPU {gpu.perplexity:.4f}")
    assert gpu.perplexity == pytest.approx(cpu.perplexity, rel=0.005)


def test_weights_only_a_baseline_and_generation(small, convert, scored, text):
    folder, converted = convert(small, "fp8-block", check=True, text=text, context=256, device="cuda")
    assert 0 < converted.check.kl < 0.02
    cpu, gpu = (scored(folder, device, baseline=small, weights_only=True) for device in ("cpu", "cuda"))
    assert gpu.perplexity == pytest.approx(cpu.perplexity, rel=0.005)
    assert set(gpu.products) - {"triton grouped bf16"} == {"decoded"}
    assert cpu.kl == pytest.approx(gpu.kl, abs=0.002)
    report = quantkit.generate(folder, "The following stateme", raw=True, max_tokens=8, device="cuda")
    assert report.text.startswith("nt")
    assert "decoded" not in report.products


def test_weights_stay_in_8_bits(small, convert):
    folder, _ = convert(small, "int8")
    with language.running(folder, device="cuda") as runner:
        language.logits(runner)
        held = torch.cuda.memory_allocated()
        runner.store.clear()
        assert 0.5 < (held - torch.cuda.memory_allocated()) / quantkit.inspect(folder).bytes < 1.1
