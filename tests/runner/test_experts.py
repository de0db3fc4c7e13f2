"""Grouped experts and fused steps, against transformers and against the model's own loop over its experts.

Without a GPU, the Triton kernels run in the interpreter.
"""

from functools import partial

import pytest
import torch
import transformers as hf
from transformers.models.qwen3_moe import modeling_qwen3_moe

from quantkit.kernels import layers
from quantkit.runner import fusing
from quantkit.runner.memory import plan_memory
from tests.runner.test_runner import fake_quantized
from tests.support import every_family, oracles, tiny
from tests.support.language import distance, running, with_tokenizer

pytest.importorskip("triton", reason="Triton is not installed")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOSE = 0.02 if DEVICE == "cuda" else 1e-4  # a GPU computes in bf16
ONE_LAYER = oracles.TEXT | {"num_hidden_layers": 1, "intermediate_size": 128, "head_dim": 64, "num_experts_per_tok": 2}
CONFIGS = {
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(**ONE_LAYER, moe_intermediate_size=128, num_experts=4, norm_topk_prob=True),
    "gpt-oss": lambda: hf.GptOssConfig(**ONE_LAYER, num_local_experts=4),  # transposed, interleaved, with biases
    "granitemoe": lambda: hf.GraniteMoeConfig(**ONE_LAYER, num_local_experts=4),  # gate and up in one stack
    "nemotron-h": lambda: hf.NemotronHConfig(  # no gate
        **ONE_LAYER, layers_block_type=["moe"], n_routed_experts=4, moe_intermediate_size=128
    ),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")

    def source(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            model = hf.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=torch.bfloat16)
            for key, parameter in model.named_parameters():
                parameter.data.normal_("norm" in key, 0.3 if "bias" in key or "norm" in key else 0.06)
            model.save_pretrained(root / name)
        return root / name

    return source


@pytest.fixture(autouse=True)
def with_triton(monkeypatch):
    monkeypatch.setattr(layers, "uses_triton", lambda device: True)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def routed():
    """Return the arguments of a module of experts. Expert 1 gets no token, and expert 2 gets every one."""
    generator = torch.Generator().manual_seed(1)
    hidden = torch.randn(24, 256, generator=generator) * torch.linspace(0.3, 2, 24)[:, None]
    choices = torch.tensor([[2, 0], [3, 2], [0, 2]]).repeat(8, 1)
    return hidden.bfloat16().float(), choices, torch.rand(24, 2, generator=generator).bfloat16().float()


def run_experts(runner, fused=True, tokens=24):
    arguments = (each[:tokens].to(DEVICE, runner.dtype if each.is_floating_point() else None) for each in routed())
    with runner.running(fused):
        return experts_of(runner.model)(*arguments).float().cpu()


@pytest.mark.parametrize("name", CONFIGS)
def test_experts_equal_transformers(name, sources):
    with torch.no_grad():
        expected = experts_of(oracles.load(sources(name), dtype=torch.float32))(*routed())
    for capacity_bytes in 1 << 30, 0:
        with running(sources(name), device=DEVICE, capacity_bytes=capacity_bytes) as runner:
            assert distance(run_experts(runner), expected) < CLOSE
            assert bool(runner.store._cached_bytes) == bool(capacity_bytes)
            assert (runner.grouped_experts[0].up in runner.store.derived) == bool(capacity_bytes)


@pytest.mark.parametrize(
    ("name", "to", "weights_only", "kind"),
    [
        ("qwen3-moe", "fp8-block", False, "fp8"),
        ("qwen3-moe", "int8", False, "int8"),
        ("qwen3-moe", "fp8-block", True, None),
        ("qwen3-moe", "gguf:q8_0", False, None),
        ("qwen3-moe", "nvfp4", False, None),
        ("qwen3-moe", "w4a16", False, None),
        ("qwen3-moe", "ct-fp8:channel", False, "fp8"),
        ("gpt-oss", "int8", False, "int8"),
        ("gpt-oss", "fp8-block", False, "fp8"),
        ("gpt-oss", "mxfp4", False, None),
        ("granitemoe", "fp8-block:ue8m0", False, "fp8"),
    ],
)
def test_quantized_experts_equal_the_loop_over_experts(name, to, weights_only, kind, sources, convert):
    if to in ("nvfp4", "mxfp4", "w4a16"):
        pytest.importorskip("quantkit_int4" if to == "w4a16" else "quantkit_microscaling")
    folder, _ = convert(with_tokenizer(sources(name)), to)
    with running(folder, weights_only, DEVICE) as runner:
        runner.store.band_elements = 3 * 128 * 256  # three experts are decoded at once, and then one
        found = run_experts(runner)
        kernels, count = runner.ops.count_matmul_kernels(), len(set(runner.grouped_experts[0].names))
        floats = "bf16" if DEVICE == "cuda" else "fp32"
        assert kernels == {f"triton grouped {kind or floats}": count} | ({} if kind else {"decoded": count})
        held = runner.store._cached_bytes
        assert distance(found, run_experts(runner, fused=False)) < CLOSE * (2 if kind else 1)
        if not kind:  # decoding goes expert by expert for a single token, and if one expert exceeds a band
            assert distance(found[:1], run_experts(runner, tokens=1)) < CLOSE
            runner.store.band_elements = 128 * 128
            assert distance(found, run_experts(runner)) < CLOSE
        assert runner.store._cached_bytes == held  # the loop reads the same stacks
        assert runner.warnings == []


@pytest.mark.parametrize("static", [False, True])
def test_experts_share_a_per_tensor_scale_as_in_vllm(static, sources, tmp_path, monkeypatch):
    """A dynamic scale covers one window in all experts. Of static scales, the largest serves all."""
    from quantkit.kernels.matmul import triton_launch

    monkeypatch.setattr("quantkit.kernels.matmul.reference.quantize_inputs", triton_launch.quantize_inputs)
    tensors = tiny.load(sources("qwen3-moe"))
    names = [name for name in tensors if ".experts." in name]
    tensors |= tiny.tensor_fp8({name: tensors[name] for name in names})
    matrices = {name: tensors[name].float() * tensors[f"{name}_scale"].float() for name in names}
    if static:
        tensors |= {name.replace("weight", "input_scale"): torch.tensor(0.01 / (1 + i)) for i, name in enumerate(names)}
    scheme = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    folder = tiny.save(tmp_path / "in", tensors, tiny.config_of(sources("qwen3-moe")), quantization_config=scheme)

    def project(values, choices, *projections):
        scale = values.abs().max() / 448
        if static:
            scale = max(0.01 / (1 + i) for i, name in enumerate(names) if name.split(".")[-2] in projections)
        for projection in projections:
            stack = torch.stack([matrices[f"model.layers.0.mlp.experts.{e}.{projection}.weight"] for e in range(4)])
            yield (stack[choices] @ fake_quantized(values, scale=scale)[..., None])[..., 0]

    expected = []
    for hidden, choices, weights in zip(*(each.split(12) for each in routed()), strict=True):
        gate, up = project(hidden[:, None], choices, "gate_proj", "up_proj")
        [outputs] = project(torch.nn.functional.silu(gate) * up, choices, "down_proj")
        expected.append((outputs * weights[..., None]).sum(1))
    for capacity_bytes in 1 << 30, 0:
        with running(folder, device=DEVICE, capacity_bytes=capacity_bytes) as runner:
            runner.ops.window_tokens = 12
            assert distance(run_experts(runner), torch.cat(expected)) < 2 * CLOSE
            assert distance(run_experts(runner, tokens=12), expected[0]) < 2 * CLOSE  # a batch of one window
            assert plan_memory([runner], 12, None).batch_windows > 1


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_a_whole_model_equals_transformers(name, sources, monkeypatch):
    from quantkit.kernels.layers import triton_launch

    ran, launch, own = set(), triton_launch._launch, modeling_qwen3_moe.apply_rotary_pos_emb
    monkeypatch.setattr(triton_launch, "_launch", lambda *a, **k: ran.add(a[0].__name__) or launch(*a, **k))
    expected = oracles.logits(oracles.load(sources(name), dtype=torch.float32))[0]
    with running(sources(name), device=DEVICE) as runner:
        [hidden] = runner.hidden_states([torch.arange(3, 67)[None]], streamed=True)
        errors = (runner.logits(hidden[0]).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.9 if DEVICE == "cuda" else 1) < CLOSE  # bf16 sends a few tokens to other experts
    # gpt-oss has its own gating and RoPE, and rounds its norms later, which float32 does not show.
    others = {"rms_norm", "rotate", "swiglu"} if name == "qwen3-moe" else {"rms_norm"} if DEVICE == "cpu" else set()
    assert ran == {"sum_experts"} | others
    assert modeling_qwen3_moe.apply_rotary_pos_emb is own


def test_split_experts_whose_gate_and_up_were_two_stacks_are_joined(tmp_path, convert):
    every_family.tiny_model("step3p7").bfloat16().save_pretrained(tmp_path / "in")
    folder, _ = convert(tmp_path / "in", "ct-fp8")
    model = hf.AutoModelForImageTextToText.from_pretrained(convert(folder, "fp32")[0], dtype=torch.float32)
    hidden, choices, weights = routed()
    arguments = 20 * hidden[:, : every_family.WIDTH], choices, weights
    with running(folder, weights_only=True) as runner, runner.running():
        assert distance(experts_of(runner.model)(*arguments), experts_of(model)(*arguments)) < 1e-4
        assert bool(runner.grouped_experts) == hasattr(experts_of(model), "has_gate")  # not in transformers 5.17


def test_a_gating_that_only_resembles_swiglu_keeps_its_code():
    def gate(values, limit):
        return torch.nn.functional.silu(values[:, :64].clamp(max=limit)) * values[:, 64:]

    for limit in 7.0, 60.0, torch.inf:
        own = partial(gate, limit=limit)
        for dtype in torch.bfloat16, torch.float16:
            assert (fusing.gating(own, 128, dtype, torch.device(DEVICE)) is own) == (limit < torch.inf)


@pytest.mark.parametrize("chunk_bytes", [50_000, 200_000])  # part of an expert, and three of the four
def test_stacks_are_read_in_chunks(chunk_bytes, sources, monkeypatch):
    monkeypatch.setattr("quantkit.runner.store._CHUNK_BYTES", chunk_bytes)
    stored = tiny.load(sources("gpt-oss"))["model.layers.0.mlp.experts.down_proj"]
    with running(sources("gpt-oss"), device=DEVICE) as runner:
        [stack] = runner.store.stack(runner.grouped_experts[0].down.projections[0]).values()
    assert torch.equal(stack.cpu(), stored.mT)


def test_calibration_sees_each_expert(sources):
    seen = set()

    def observe(inputs, matrix, multiply):
        seen.update(weight.name for weight in matrix.weights)
        return multiply(inputs)

    with running(sources("qwen3-moe"), device=DEVICE) as runner:
        runner.ops.matmul_hook = observe
        run_experts(runner)
        assert seen == {name for name in runner.grouped_experts[0].names if ".experts.1." not in name}
