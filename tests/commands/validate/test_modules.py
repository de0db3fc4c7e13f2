"""How engines name and build modules, how `validate` rates their errors, and whether its remedies are true."""

import pytest
import torch

import quantkit
from tests.support import oracles, tiny
from tests.support.validating import BLOCK, LAYER, OWN_CODE, changed, failing, findings, found

ALL, SERVERS = "vllm transformers sglang", "vllm sglang"
KEY = "modules_to_not_convert"
TOWER = "model.visual.blocks.0.attn.out_proj"


def base_model(folder, **settings):
    tensors = {name.removeprefix("model."): each for name, each in tiny.llama().items() if name != "lm_head.weight"}
    return tiny.save(folder, tensors, tie_word_embeddings=True, **settings)


def quantized(module, *shape):
    codes, scale = tiny.to_blocks(tiny.randn(*shape))
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scale}


def test_a_base_model_is_listed_as_loaders_name_it(tmp_path, convert):
    source = base_model(tmp_path / "in")
    folder, _ = convert(source, "ct-fp8", skip=["down_proj"])
    assert {tiny.DOWN, tiny.DOWN.removeprefix("model.")} <= set(tiny.skip_list(folder))
    ours, theirs = (oracles.logits(oracles.load(each, dequantize=False)) for each in (folder, source))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()
    for name, prefixed, engines in (("stored", False, "vllm transformers"), ("loaded", True, "")):
        entries = ["lm_head", *(each for each in tiny.skip_list(folder) if each.startswith("model.") == prefixed)]
        config = tiny.quantization_of(folder) | {"ignore": entries}
        assert failing(changed(folder, tmp_path / name, quantization_config=config), "skip-missing") == engines


def test_an_embedding_model_has_no_head_to_list(tmp_path, convert):
    folder, _ = convert(base_model(tmp_path / "in", architectures=["LlamaModel"]), "ct-fp8", skip=["down_proj"])
    config = tiny.quantization_of(folder) | {"ignore": [f"layers.{n}.mlp.down_proj" for n in (0, 1)]}
    assert found(changed(folder, tmp_path / "embeds", quantization_config=config)) == {}
    generating = changed(folder, tmp_path / "generates", quantization_config=config, architectures=["LlamaForCausalLM"])
    assert "lm_head" in found(generating, engine="transformers")["skip-missing"]


@pytest.mark.parametrize(
    ("model_type", "module", "engines"),
    [
        ("deepseek_v32", f"{LAYER}.mlp.gate", ALL),
        ("qwen3_next", f"{LAYER}.mlp.gate", "transformers"),
        ("qwen3_next", f"{LAYER}.mlp.shared_expert_gate", SERVERS),
        ("deepseek_v32", f"{LAYER}.self_attn.indexer.weights_proj", SERVERS),
        ("qwen3_vl", TOWER, "sglang"),
    ],
)
def test_a_quantized_module_that_engines_always_build_unquantized(
    llama8, tmp_path, convert, model_type, module, engines
):
    source = changed(llama8, tmp_path / "in", quantized(module, 128, 256), model_type=model_type, **OWN_CODE)
    assert failing(source, "not-targeted") == engines
    assert "keeps" not in findings(source)[0].remedy
    assert failing(convert(source, "fp8-block")[0]) == ""


def test_an_unlisted_tower_that_vllm_would_quantize(llama8, tmp_path):
    tower = {f"{TOWER}.weight": tiny.randn(128, 128)}
    assert (
        failing(changed(llama8, tmp_path / "qwen", tower, model_type="qwen3_vl", **OWN_CODE), "skip-missing") == "vllm"
    )
    assert failing(changed(llama8, tmp_path / "other", tower, model_type="novel")) == ""


def test_a_checkpoint_that_each_engine_fails_on_in_its_own_way(llama8, tmp_path):
    config = {key: value for key, value in BLOCK.items() if key != "activation_scheme"}
    assert quantkit.validate(changed(llama8, tmp_path / "some", quantization_config=config)).ok
    report = quantkit.validate(changed(llama8, tmp_path / "all", quantization_config=config | {"scale_fmt": None}))
    assert (report.ok, {each.severity for each in report.findings}) == (False, {"error"})


def test_a_ragged_source_that_no_engine_loads_is_still_repaired(tmp_path, convert):
    shapes = {"gate_proj": (200, 256), "up_proj": (200, 256), "down_proj": (256, 200)}
    mlps = {f"model.layers.{n}.mlp.{leaf}.weight": tiny.randn(*shape) for n in (0, 1) for leaf, shape in shapes.items()}
    source = tiny.save(
        tmp_path / "in", tiny.block_fp8(tiny.llama() | mlps), intermediate_size=200, quantization_config=BLOCK
    )
    assert not quantkit.validate(source).ok
    folder, report = convert(source, "fp8-block")
    assert any("not for vLLM and SGLang" in warning for warning in report.warnings)
    tiny.assert_same(tiny.load(folder), tiny.load(source))


def assert_remedy_is_true(source, convert, kept):
    [remedy] = {each.remedy for each in findings(source) if "fixes it" in each.remedy}
    folder, _ = convert(source, remedy.split("--to ")[1].split("`")[0])
    before, after = tiny.load(source), tiny.load(folder)
    names = [f"{module}.weight" for module in tiny.quantized_modules(source)]
    same = all(torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8)) for name in names)
    assert (same, "keeps the weights' bytes" in remedy) == (kept, kept)


@pytest.mark.parametrize(
    ("block", "kept"), [([64, 64], True), ([1, 32], False), ([128, 64], False), ([256, 256], False)]
)
def test_repair_promises_the_bytes_only_of_blocks_that_it_writes(tmp_path, convert, block, kept):
    tensors = tiny.llama()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        tensors[name] = (tensors[name].float() * 1000).to(tiny.FP8)
        tensors[f"{name}_scale"] = torch.full((-(-rows // block[0]), columns // block[1]), 1e-3)
    source = tiny.save(tmp_path / "in", tensors, quantization_config=BLOCK | {"weight_block_size": block})
    assert_remedy_is_true(source, convert, kept)


def test_repair_does_not_promise_the_bytes_of_mixed_schemes(llama, tmp_path, convert):
    blocks, channels = (convert(llama, to)[0] for to in ("ct-fp8:block", "ct-fp8:channel"))
    groups = {
        part: tiny.quantization_of(folder)["config_groups"]["group_0"] | {"targets": [rf"re:.*\.{part}\."]}
        for part, folder in (("mlp", blocks), ("self_attn", channels))
    }
    config = tiny.quantization_of(blocks) | {"config_groups": groups, "sparsity_config": {}}
    attention = {name: each for name, each in tiny.load(channels).items() if "self_attn" in name}
    assert_remedy_is_true(changed(blocks, tmp_path / "in", attention, quantization_config=config), convert, False)


@pytest.mark.parametrize("by_row", [False, True])
def test_fp8_without_blocks_has_one_scale_for_each_weight(tmp_path, convert, by_row):
    tensors = tiny.tensor_fp8(tiny.llama())
    for name in [name for name in tensors if name.endswith("_scale") and by_row]:
        tensors[name] = tensors[name].expand(len(tensors[name.removesuffix("_scale")]), 1)
    source = tiny.save(
        tmp_path / "in", tensors, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"}
    )
    assert set(found(source, engine="vllm")) == ({"scale-shape"} if by_row else set())
    assert_remedy_is_true(source, convert, True)
