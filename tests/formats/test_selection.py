"""Which modules are quantized, and whether each engine reads the skip list the same way."""

import re

import pytest
import torch

import quantkit
from tests.support import every_family, oracles, tiny
from tests.support.validating import OWN_CODE

SQUARE = (256, 256)
QUANTIZED = {
    "model.layers.0.self_attn.q_a_proj": SQUARE,
    "model.layers.0.self_attn.q_b_proj": SQUARE,
    "model.layers.0.self_attn.kv_a_proj_with_mqa": (576, 256),
    "model.layers.0.self_attn.kv_b_proj": SQUARE,
    "model.layers.0.self_attn.indexer.wq_b": SQUARE,
    "model.layers.0.self_attn.indexer.wk": (128, 256),
    "model.layers.0.mlp.shared_expert.gate_proj": SQUARE,
    "model.layers.0.mlp.shared_expert.up_proj": SQUARE,
    **{f"model.layers.0.mlp.experts.{e}.{leaf}": SQUARE for e in (0, 1) for leaf in ("w1", "w2", "w3")},
    **{f"model.layers.1.linear_attn.{leaf}": SQUARE for leaf in ("in_proj_qkv", "in_proj_z", "out_proj")},
    "model.layers.2.self_attn.o_proj": SQUARE,  # past num_hidden_layers: multi-token prediction
    "mtp.layers.0.self_attn.kv_b_proj": SQUARE,
}
KEPT = {
    **dict.fromkeys(["lm_head", "model.embed_tokens", "model.layers.2.embed_tokens"], SQUARE),
    **dict.fromkeys(["model.layers.2.shared_head.head", "model.layers.2.eh_proj", "mtp.fc"], SQUARE),
    **dict.fromkeys(["model.layers.0.mlp.gate", "model.layers.1.mlp.router.classifier"], SQUARE),
    **dict.fromkeys(["model.visual.blocks.0.mlp.up_proj", "audio_tower.layers.0.fc1"], SQUARE),
    **dict.fromkeys(["model.layers.1.linear_attn.in_proj_a", "model.layers.1.linear_attn.in_proj_b"], SQUARE),
    "model.layers.0.self_attn.indexer.weights_proj": SQUARE,
    "model.layers.0.mlp.shared_expert_gate": (1, 256),
    "model.layers.1.novelty": SQUARE,
}


def weights(shapes):
    return {f"{module}.weight": tiny.randn(*shape, seed=seed) for seed, (module, shape) in enumerate(shapes.items())}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    others = {"model.layers.1.linear_attn.conv1d": (256, 1, 4), "model.norm": (256,)}
    return tiny.save(tmp_path_factory.mktemp("zoo") / "in", weights(QUANTIZED | KEPT | others), model_type="zoo")


def by_regex(entry, module):
    return entry.startswith("re:") and re.match(entry[3:], module) is not None


MATCHES = {
    "fp8": {
        "vLLM": lambda entry, module: entry == module,
        "SGLang": lambda entry, module: f".{entry.removeprefix('model.')}." in f".{module}.",
        "transformers": lambda entry, module: re.match(rf"{entry}(\.|$)", module) or module.endswith(entry),
    },
    "compressed-tensors": {
        "vLLM and transformers": lambda entry, module: entry == module or by_regex(entry, module),
        "SGLang": lambda entry, module: f".{module}".endswith(f".{entry}") or by_regex(entry, module),
    },
}


def assert_engines_agree(folder):
    """Under each engine's own matching rule, exactly the unquantized matrices are skipped."""
    matrices = [name[:-7] for name, each in tiny.load(folder).items() if each.ndim == 2 and name.endswith(".weight")]
    entries, plain = tiny.skip_list(folder), set(matrices) - tiny.quantized_modules(folder)
    for engine, matches in MATCHES[tiny.quantization_of(folder)["quant_method"]].items():
        assert {module for module in matrices if any(matches(entry, module) for entry in entries)} == plain, engine


@pytest.mark.parametrize("to", tiny.QUANTIZED)
def test_selection_needs_no_flags(zoo, convert, to):
    folder, report = convert(zoo, to)
    kept_too = () if "block" in to else ("wk", "q_a_proj", "_mqa") if to == "ct-fp8:tensor" else ("wk",)
    kept_too += ("q_a_proj", "_mqa") if to.startswith("fp8-block") else ()  # transformers misreads a short block
    quantized = {module for module in QUANTIZED if not module.endswith(kept_too)}
    assert tiny.quantized_modules(folder) == quantized
    assert {each.name for each in report.kept} == {*KEPT, *QUANTIZED} - quantized
    assert any("model.layers.1.novelty" in warning for warning in report.warnings)
    assert "model.layers.1.linear_attn.in_proj_ba" in tiny.skip_list(folder)
    assert_engines_agree(folder)
    before, after = tiny.load(zoo), tiny.load(folder)
    tiny.assert_same(*({name: each[name] for name in before if name[:-7] not in quantized} for each in (before, after)))


@pytest.mark.slow
@pytest.mark.parametrize("to", ["fp8-block", "ct-fp8:block"])
@pytest.mark.parametrize(
    ("pattern", "kept", "also_listed"),
    [
        ("q_a_proj", "q_a_proj|_mqa", ["self_attn.fused_qkv_a_proj", "self_attn.fused_qkv_a_proj_with_mqa"]),
        ("experts.1.w2", r"\.experts\.", ["mlp.experts", "mlp.experts.0.gate_proj", "mlp.experts.0.down_proj"]),
        ("*.shared_expert.up_*", "shared_expert", ["mlp.shared_expert.gate_up_proj"]),
        ("model.layers.0.self_attn.kv_b_proj.weight", "kv_b_proj", []),  # SGLang would apply it to mtp too
        (r"re:layers\.[12]\.", r"layers\.[12]", []),
        ("model.layers.1", r"layers\.1", []),
        ("lm_head", "nothing more", []),
    ],
)
def test_skip_extends_to_the_whole_group(zoo, convert, to, pattern, kept, also_listed):
    folder, _ = convert(zoo, to, skip=[pattern])
    kept += "|q_a_proj|_mqa" if to == "fp8-block" else ""
    assert tiny.quantized_modules(folder) == {module for module in QUANTIZED if not re.search(kept, module)}
    assert {f"model.layers.0.{name}" for name in also_listed} <= set(tiny.skip_list(folder))
    assert_engines_agree(folder)


@pytest.mark.parametrize("pattern", ["down_prj", "proj", "layers.*.experts", "re:^layers", ""])
def test_a_pattern_that_matches_nothing(llama, convert, pattern):
    with pytest.raises(quantkit.CheckpointError, match="matches no module"):
        convert(llama, "int8", skip=["o_proj", pattern])


def test_a_tied_head_is_listed_but_not_made(tmp_path, convert):
    tensors = {name: tensor for name, tensor in tiny.llama().items() if name != "lm_head.weight"}
    folder, _ = convert(tiny.save(tmp_path / "in", tensors, tie_word_embeddings=True), "fp8-block", skip=["lm_head"])
    assert "lm_head" in tiny.skip_list(folder)
    assert "lm_head.weight" not in tiny.load(folder)


@pytest.mark.parametrize(("to", "rows"), [("fp8-block", 192), ("int8", 136)])
def test_an_unsupported_shape_leaves_its_fused_group_unquantized(tmp_path, convert, to, rows):
    source = tiny.save(tmp_path / "in", tiny.llama() | weights({"model.layers.0.self_attn.k_proj": (rows, 256)}))
    folder, report = convert(source, to)
    assert {each.name for each in report.kept if "proj" in each.name} == {
        f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"
    }
    assert any(f"{rows}x256" in warning for warning in report.warnings)
    assert_engines_agree(folder)


@pytest.mark.parametrize(("hidden", "block"), [(256, 128), (576, 64), (160, 32)])
def test_the_block_size_follows_the_hidden_size(tmp_path, convert, hidden, block):
    source = tiny.save(tmp_path / "in", weights({tiny.DOWN: (hidden, 256)}), hidden_size=float(hidden))
    assert tiny.quantization_of(convert(source, "fp8-block")[0])["weight_block_size"] == [block, block]
    [group] = tiny.quantization_of(convert(source, "ct-fp8:block")[0])["config_groups"].values()
    assert (group["weights"]["block_structure"], group["input_activations"]["group_size"]) == ([block, block], block)
    if block != 128:
        with pytest.raises(quantkit.CheckpointError, match=r"Nothing would be quantized.*multiple of 128"):
            convert(source, "fp8-block", options={"block": 128})


def test_requantizing_covers_every_scaled_module_and_no_other(tmp_path, convert):
    plain = "model.layers.0.self_attn.q_b_proj"
    tensors = weights(QUANTIZED | KEPT)
    for module in {*QUANTIZED, "model.layers.1.novelty", "lm_head"} - {plain}:
        tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"] = tiny.to_blocks(tensors[f"{module}.weight"])
    source = tiny.save(tmp_path / "in", tensors, model_type="zoo", quantization_config=tiny.BLOCK_FP8)
    folder, report = convert(source, "fp8-block:ue8m0")

    assert tiny.quantized_modules(folder) == {*QUANTIZED, "model.layers.1.novelty"} - {plain}
    before, after = tiny.dequantized(source), tiny.load(folder)
    for module in tiny.quantized_modules(folder):
        codes, scales = tiny.to_blocks(before[f"{module}.weight"], power_of_two=True)
        assert after[f"{module}.weight"].float().equal(codes.float())
        assert after[f"{module}.weight_scale_inv"].equal(scales)
    assert after[f"{plain}.weight"].equal(tensors[f"{plain}.weight"])
    assert after["lm_head.weight"].equal(before["lm_head.weight"].bfloat16())  # engines load no FP8 head
    assert any("written as bf16: lm_head" in warning for warning in report.warnings)
    assert_engines_agree(folder)


@pytest.mark.parametrize(
    ("model_type", "skip"),
    [("gpt_oss", []), ("novel", []), ("gemma4_text", ["experts"]), ("qwen3_5_moe", ["experts.down_proj"])],
)
def test_stacks_that_stay_unquantized_stay_whole(tmp_path, convert, model_type, skip):
    layer = "model.layers.0.mlp.experts"
    stacks = {f"{layer}.gate_up_proj": tiny.randn(2, 256, 256), f"{layer}.down_proj": tiny.randn(2, 128, 256)}
    folder, report = convert(
        tiny.save(tmp_path / "in", tiny.llama() | stacks, model_type=model_type, **OWN_CODE), "ct-fp8", skip=skip
    )
    tiny.assert_same({name: tensor for name, tensor in tiny.load(folder).items() if "experts" in name}, stacks)
    assert set(stacks) <= {each.name for each in report.kept}
    assert {layer, f"{layer}.0.up_proj"} <= set(tiny.skip_list(folder))


def test_llama4_quantizes_permuted_projections_only_with_one_scale(tmp_path, convert):
    source = tiny.save(tmp_path / "in", tiny.llama(), model_type="llama4_text", **OWN_CODE)
    for to, expected in (("fp8-block", False), ("ct-fp8", False), ("ct-fp8:tensor", True)):
        assert ("model.layers.0.self_attn.v_proj" in tiny.quantized_modules(convert(source, to)[0])) == expected


def test_conv1d_models_are_refused(tmp_path, convert):
    with pytest.raises(quantkit.CheckpointError, match="Conv1D"):
        convert(tiny.save(tmp_path / "in", weights({"h.0.mlp.c_fc": SQUARE}), model_type="gpt2"), "int8")


def test_tensor_parallel_sizes_are_reported(llama, convert):
    assert convert(llama, "fp8-block")[1].notes == ["The blocks divide at tensor-parallel size 1."]
    assert convert(llama, "fp8-block", options={"block": 64})[1].notes[0].endswith("size 1, 2, 4.")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "qwen4_moe_text", "hy_v3"])
def test_stacks_are_split_where_loaders_merge_them_again(tmp_path, convert, kind):
    if kind not in every_family.CLASSES:
        pytest.skip(f"the installed transformers lacks {kind}")
    every_family.tiny_model(kind).save_pretrained(tmp_path / "in", save_original_format=False)
    folder, _ = convert(tmp_path / "in", "ct-fp8")
    assert "model.layers.3.mlp.experts.1.up_proj" in tiny.quantized_modules(folder)
    oracles.load(folder, dequantize=False)


def test_dequantizing_stacks_the_experts_of_models_that_need_stacks(tmp_path, convert):
    layer, shapes = "model.layers.0.experts", {"gate_proj": (128, 256), "up_proj": (128, 256), "down_proj": (256, 128)}
    tensors = tiny.block_fp8(weights({f"{layer}.{e}.{leaf}": shape for leaf, shape in shapes.items() for e in (0, 1)}))
    source = tiny.save(
        tmp_path / "in", tensors, text_config={"model_type": "gemma4_text"}, quantization_config=tiny.BLOCK_FP8
    )
    gate, up, down = (
        torch.stack([tiny.dequantized(source)[f"{layer}.{e}.{leaf}.weight"] for e in (0, 1)]) for leaf in shapes
    )
    expected = {f"{layer}.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.down_proj": down}
    tiny.assert_same(tiny.load(convert(source, "fp32")[0]), expected)


def test_skips_joined_by_commas(llama, convert):
    with pytest.raises(quantkit.CheckpointError, match="a --skip of its own"):
        convert(llama, "int8", skip=["down_proj,up_proj"])
