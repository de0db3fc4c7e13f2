"""What quantkit writes, read by transformers and compressed-tensors."""

from functools import cache

import pytest
import torch

from tests.support import oracles, tiny

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.slow]

DENSE = ["llama", "llava", "qwen2.5-vl"]
MOE = ["qwen3-moe", "mixtral", "deepseek", "deepseek-no-q-lora"]
NOT_LOADED_FOR_MOE = ["ct-fp8:block", "int8"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return cache(lambda name, **saving: oracles.generate(name, tmp_path_factory.mktemp("model"), **saving))


@pytest.mark.parametrize(
    ("name", "to"),
    [(name, to) for name in DENSE + MOE for to in tiny.QUANTIZED if name in DENSE or to not in NOT_LOADED_FOR_MOE],
)
def test_loads_with_exactly_the_stored_weights(model, convert, tmp_path, name, to):
    folder, report = convert(model(name), to)
    oracles.assert_loads_exactly(folder, tmp_path / "plain")
    modules = tiny.quantized_modules(folder)
    error = tiny.error_between(tiny.dequantized(folder), tiny.load(model(name)), [f"{m}.weight" for m in modules])
    assert 0 < error < 0.03
    assert report.relative_error == pytest.approx(error, rel=1e-3)
    assert any(".experts." in module for module in modules) == (name in MOE)


@pytest.mark.parametrize("skip", [(), ("layers.1.*.k_proj", "re:layers.0.mlp.down")])
@pytest.mark.parametrize("to", ["ct-fp8:channel", "ct-fp8:block", "ct-fp8:tensor", "int8"])
@pytest.mark.parametrize("name", DENSE)
def test_the_route_that_obeys_the_ignore_list(model, convert, name, to, skip):
    served = oracles.logits(oracles.load(convert(model(name), to, skip=skip)[0], dequantize=False))
    original = oracles.logits(oracles.load(model(name)))
    assert 0 < (served - original).norm() / original.norm() < 0.1


@pytest.mark.parametrize("to", NOT_LOADED_FOR_MOE)
@pytest.mark.parametrize("name", [*MOE, "deepseek-ragged"])
def test_experts_that_transformers_cannot_load_decompress_in_the_library(model, convert, name, to):
    folder, report = convert(model(name), to)
    decompressed = oracles.decompress(folder)
    ours = tiny.load(convert(folder, "fp32")[0])
    tiny.assert_same(decompressed, {key: ours[key] for key in decompressed})
    assert tiny.error_between(decompressed, tiny.load(model(name)), decompressed) < 0.03
    assert any("not for transformers" in warning for warning in report.warnings)


@pytest.mark.parametrize("to", ["fp8-block", "fp8-block:ue8m0"])
def test_fp8_block_has_a_short_last_block_only_if_the_source_does(model, convert, tmp_path, to):
    source, module = model("deepseek-ragged"), "model.layers.0.self_attn.kv_a_proj_with_mqa"
    folder, _ = convert(source, to)
    assert module not in tiny.quantized_modules(folder)
    oracles.assert_loads_exactly(folder, tmp_path / "plain")

    folder, report = convert(convert(source, "ct-fp8:block")[0], to)
    tensors = tiny.load(folder)
    assert (tensors[f"{module}.weight"].shape, tensors[f"{module}.weight_scale_inv"].shape) == ((576, 256), (5, 2))
    assert any("not for transformers" in warning and module in warning for warning in report.warnings)

    relabelled, _ = convert(folder, "ct-fp8:block")
    tiny.assert_same(tiny.load(relabelled), {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()})
    assert tiny.error_between(oracles.decompress(relabelled), tiny.load(source), [f"{module}.weight"]) < 0.045


@pytest.mark.parametrize("to", ["fp8-block", "ct-fp8:channel", "ct-fp8:tensor"])
def test_stacked_experts_give_the_same_model_as_separate_ones(model, convert, to):
    stacked = model("qwen3-moe", save_original_format=False)
    assert tiny.load(stacked)["model.layers.0.mlp.experts.gate_up_proj"].shape == (4, 256, 256)
    tiny.assert_same(tiny.load(convert(stacked, to)[0]), tiny.load(convert(model("qwen3-moe"), to)[0]))


@pytest.mark.parametrize("to", ["fp8-block", "ct-fp8:channel"])
@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
def test_a_layer_of_skipped_experts_loads(model, convert, tmp_path, name, to):
    folder, _ = convert(model(name), to, skip=["layers.1.*.experts.2"])
    assert not any("layers.1." in module and "experts" in module for module in tiny.quantized_modules(folder))
    oracles.assert_loads_exactly(folder, tmp_path / "plain")


def test_transposed_stacks_survive_a_round_trip(model, convert):
    original = tiny.load(model("llama4"))
    folder, _ = convert(model("llama4"), "ct-fp8:channel")
    stack = original["model.layers.0.feed_forward.experts.gate_up_proj"]
    up = tiny.dequantized(folder)["model.layers.0.feed_forward.experts.2.up_proj.weight"]
    assert (up - stack[2, :, 128:].T).norm() / up.norm() < 0.03

    folded, _ = convert(folder, "bf16")
    oracles.load(folded)
    assert torch.equal(
        tiny.load(folded)["model.layers.0.feed_forward.experts.gate_up_proj"][2, :, 128:].T, up.bfloat16()
    )
    assert max(tiny.error_between(tiny.load(folded), original, [name]) for name in original) < 0.03


@pytest.mark.parametrize("to", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["deepseek", "llava"])
def test_dequantized_models_load_in_their_own_dtype(model, convert, name, to):
    folder, _ = convert(convert(model(name), "fp8-block")[0], to)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[to]
    assert {each.dtype for key, each in oracles.load(folder, dtype="auto").named_parameters() if "proj" in key} == {
        dtype
    }


@pytest.mark.parametrize(("name", "skip"), [("phimoe", []), ("llama4", []), ("llama4", ["layers.1"])])
def test_modules_that_transformers_renames_or_splits_are_skipped_there_too(model, convert, name, skip):
    folder, report = convert(model(name), "ct-fp8", skip=skip)
    served, original = oracles.logits(oracles.load(folder, dequantize=False)), oracles.logits(oracles.load(model(name)))
    assert (served - original).norm() / original.norm() < 0.2
    assert [each for each in report.warnings if not each.startswith("Left unquantized")] == []
