"""The checks of `validate` that apply to every engine, and how `convert` handles the same faults."""

import json
import re
import shutil

import pytest
import torch

import quantkit
from quantkit.formats import fp8_block
from tests.cli.test_cli import run
from tests.support import language, oracles, tiny
from tests.support.validating import BLOCK, LAYER, changed, edit_json, found, only

WEIGHT = f"{tiny.DOWN}.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def copy(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    language.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("deep", [False, True])
def test_a_valid_checkpoint_has_no_findings(llama, copy, convert, deep):
    for source in (llama, convert(llama, "ct-fp8:block")[0], copy):
        report = quantkit.validate(source, deep=deep)
        assert (report.ok, report.findings, report.engines) == (True, [], ["vllm", "sglang", "transformers"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "settings", "code", "words"),
    [
        ({WEIGHT: None}, {}, "missing-tensor", WEIGHT),
        ({f"{LAYER}.self_attn.v_proj.weight": None}, {}, "missing-tensor", "v_proj"),
        ({f"{LAYER}.input_layernorm.weight": None}, {}, "missing-tensor", "input_layernorm"),
        ({"model.norm.weight": None}, {}, "missing-tensor", "model.norm.weight"),
        ({"model.norm.weight": torch.ones(128)}, {}, "wrong-shape", "model.norm.weight"),
        ({f"model.layers.{n}.self_attn.o_proj.weight": None for n in (0, 1)}, {}, "missing-tensor", "o_proj"),
        (
            {f"{LAYER}.input_layernorm.weight": None, "model.layers.1.post_attention_layernorm.weight": None},
            {},
            "missing-tensor",
            "_layernorm",
        ),
        ({EMBEDDING: None}, {}, "missing-tensor", EMBEDDING),
        ({EMBEDDING: None, "lm_head.weight": None}, {"tie_word_embeddings": True}, "missing-tensor", EMBEDDING),
        ({EMBEDDING: None}, {"tie_word_embeddings": True, "eos_token_id": 999}, "token-out-of-range", "999"),
        ({f"{LAYER}.self_attn.q_proj.bias": torch.ones(256)}, {}, "missing-tensor", "layers.1.self_attn.q_proj.bias"),
        ({}, {"num_hidden_layers": 3}, "missing-tensor", "model.layers.2"),
        ({}, {"num_hidden_layers": 10**12}, "missing-tensor", "model.layers.2"),
        ({}, {"num_hidden_layers": 1}, "unexpected-tensor", "model.layers.1"),
        ({"lm_head.weight": None}, {}, "missing-head", "lm_head.weight"),
        ({"lm_head.weight": None}, {"tie_word_embeddings": None}, "missing-head", "lm_head.weight"),
        ({}, {"intermediate_size": 1024}, "wrong-shape", "1024"),
        ({}, {"num_key_value_heads": 4}, "wrong-shape", "_proj"),
        ({}, {"vocab_size": 300}, "wrong-shape", "300"),
        ({}, {"eos_token_id": [2, 320]}, "token-out-of-range", "320"),
        ({}, {"pad_token_id": 400}, "token-out-of-range", "400"),
    ],
)
def test_tensors_against_the_config(llama, tmp_path, tensors, settings, code, words):
    source = changed(llama, tmp_path / "in", tensors, **settings)
    report = quantkit.validate(source)
    assert (report.ok, {each.code for each in report.findings}) == (False, {code})
    assert words in report.findings[0].message
    for to in ("int8", "bf16", "gguf:q8_0"):
        with pytest.raises(quantkit.CheckpointError, match=rf"{re.escape(words)}.*--allow {code}") as caught:
            quantkit.convert(source, tmp_path / "out", to, calibrate="none", dry_run=to == "bf16")
        assert caught.value.findings[0].code == code
        assert not (tmp_path / "out").exists()
    allowed = quantkit.convert(source, tmp_path / "out", "bf16", allow=[code])
    assert any(words in warning for warning in allowed.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral", "deepseek", "deepseek-no-q-lora", "llava", "qwen2.5-vl"])
def test_any_projection_that_is_lost_or_cut_is_found(tmp_path, name):
    source = oracles.generate(name, tmp_path / "in")
    assert found(source) == {}
    tensors = tiny.load(source)
    last = [key for key in tensors if re.search(r"layers\.1\..*(proj|mqa|w\d)\.weight", key) and "vision" not in key]
    last = [key for key in last if not re.search(r"experts\.[12]\.|shared", key)]
    assert len(last) >= 7
    for index, key in enumerate(last):
        assert key in found(changed(source, tmp_path / f"lost{index}", {key: None}))["missing-tensor"]
        assert found(changed(source, tmp_path / f"cut{index}", {key: tensors[key][:-1]})) in (
            {"wrong-shape": [key]},
            {"uneven-layers": [key]},
        )


def test_the_number_of_experts(tmp_path):
    for stacked in (False, True):
        source = oracles.generate("mixtral", tmp_path / f"in{stacked}", save_original_format=not stacked)
        for count in (3, 5):
            assert not quantkit.validate(changed(source, tmp_path / f"{stacked}{count}", num_local_experts=count)).ok


@pytest.mark.parametrize(("lost", "ok"), [(WEIGHT, False), (f"{LAYER}.self_attn.k_proj.weight", True)])
def test_an_unknown_model_type_is_only_compared_layer_by_layer(llama, tmp_path, lost, ok):
    """Some designs share keys between layers, but none leaves out one layer's down_proj."""
    report = quantkit.validate(changed(llama, tmp_path / "in", {lost: None}, model_type="novel", hidden_size=7))
    assert (report.ok, [each.subject for each in report.findings]) == (ok, [lost])
    assert "not checked" in report.notes[0]


def test_a_part_of_a_model_converts_with_a_warning(tmp_path, convert):
    source = tiny.save(tmp_path / "in", {WEIGHT: tiny.randn(256, 512)})
    assert only(source).code == "not-a-model"
    assert "only a part" in convert(source, "int8")[1].warnings[0]


def test_a_pruned_layer_is_an_error_that_converts_with_a_warning(llama, tmp_path, convert):
    source = changed(llama, tmp_path / "in", {WEIGHT: tiny.randn(256, 384)})
    assert (only(source).code, only(source).severity) == ("uneven-layers", "error")
    assert "[256, 512]" in convert(source, "int8")[1].warnings[0]


def test_faults_of_one_kind_are_one_finding_and_all_kinds_are_listed(llama8, tmp_path):
    scales = [name for name in tiny.load(llama8) if re.search("(up|down)_proj.weight_scale_inv", name)]
    report = quantkit.validate(changed(llama8, tmp_path / "in", dict.fromkeys(scales)))
    assert sorted((each.code, each.subject, each.others) for each in report.findings) == [
        ("missing-scale", f"{LAYER}.mlp.{leaf}", [f"model.layers.1.mlp.{leaf}"]) for leaf in ("down_proj", "up_proj")
    ]


def test_a_damaged_file_is_a_finding_and_a_missing_source_an_error(copy):
    shard = copy / "model-00001-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-10])
    assert "10 bytes are missing" in only(copy).message
    with pytest.raises(quantkit.CheckpointError, match="does not exist"):
        quantkit.validate(copy / "typo")


def test_a_config_over_dense_tensors_and_the_reverse(llama, llama8, tmp_path, convert):
    source = changed(llama, tmp_path / "dense", quantization_config=BLOCK)
    assert (only(source).code, only(source).severity) == ("config-without-codes", "error")
    folder, report = convert(source, "bf16")
    assert found(folder) == {}
    assert "no weight is quantized" in report.warnings[0]
    assert set(found(changed(llama8, tmp_path / "codes", quantization_config=None))) == {"codes-without-config"}


@pytest.mark.parametrize(
    ("place", "content"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("quantize_config.json", {"bits": 4, "group_size": 128}),
        ("compression_config", BLOCK | {"weight_block_size": [64, 64]}),
    ],
)
def test_a_second_config_that_disagrees(llama8, tmp_path, convert, place, content):
    source = changed(llama8, tmp_path / "in", **{} if "." in place else {place: content})
    if "." in place:
        (source / place).write_text(json.dumps(content))
    assert (only(source).code, only(source).subject, only(source).severity) == ("configs-disagree", place, "error")
    assert found(convert(source, "fp8-block")[0]) == {}


def test_kv_scales_excuse_only_a_config_that_declares_no_weights(llama, tmp_path):
    scales = {f"model.layers.{n}.self_attn.{x}_scale": torch.ones(1) for n in (0, 1) for x in "kv"}
    assert only(changed(llama, tmp_path / "fp8", scales, quantization_config=BLOCK)).code == "config-without-codes"
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    config = {"quant_method": "compressed-tensors", "kv_cache_scheme": cache}
    assert found(changed(llama, tmp_path / "cache", scales, quantization_config=config)) == {}
    config["config_groups"] = {"FP8_DYNAMIC": ["Linear"]}
    assert "config-without-codes" in found(changed(llama, tmp_path / "both", scales, quantization_config=config))


def test_a_stale_side_file_beside_dense_tensors(copy):
    (copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert found(copy) == {"config-without-codes": ["hf_quant_config.json"]}


@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.up_proj"])
def test_a_fused_group_that_is_partly_quantized(llama8, tmp_path, convert, module):
    name = f"{LAYER}.{module}"
    plain = {f"{name}.weight": tiny.llama()[f"{name}.weight"], f"{name}.weight_scale_inv": None}
    config = BLOCK | {"modules_to_not_convert": ["lm_head", name]}
    source = changed(llama8, tmp_path / "in", plain, quantization_config=config)
    assert (only(source).code, only(source).subject, only(source).severity) == ("fused-group-mixed", name, "error")
    assert found(convert(source, "fp8-block")[0]) == {}


def test_tokens_beyond_the_embedding(copy, tmp_path):
    def add(token):
        edit_json(copy / "tokenizer.json", added_tokens=[{"id": 320, "content": token, "special": True}])

    add("<image_soft_token>")  # never looked up
    assert found(copy) == {}
    add("<new>")
    assert found(copy) == {"token-out-of-range": ["tokenizer.json"]}
    with pytest.raises(quantkit.CheckpointError, match=r"320 rows.*: 320"):
        quantkit.convert(copy, tmp_path / "out", "fp8-block")
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer.model").write_bytes(b"\n\x03\n\x01a" * 321)
    assert found(copy) == {"token-out-of-range": ["tokenizer.model"]}


def test_a_file_that_cannot_be_read_hides_no_other_fault_of_the_tokens(copy, tmp_path):
    edit_json(copy / "tokenizer.json", added_tokens=[{"id": 320, "content": "<new>"}])
    (copy / "generation_config.json").write_text("")
    assert found(copy) == {"invalid-json": ["generation_config.json"], "token-out-of-range": ["tokenizer.json"]}
    with pytest.raises(quantkit.CheckpointError, match="--allow token-out-of-range"):
        quantkit.convert(copy, tmp_path / "out", "bf16", allow=["invalid-json"])


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json", "merges.txt", "LICENSE.pdf"])
def test_a_side_file_that_is_an_lfs_pointer(copy, tmp_path, name):
    (copy / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:aa\nsize 4\n")
    assert (only(copy).code, only(copy).severity) == ("lfs-pointer", "warning" if name == "LICENSE.pdf" else "error")
    if name == "LICENSE.pdf":
        assert "LICENSE.pdf is a Git LFS" in quantkit.convert(copy, tmp_path / "out", "bf16").warnings[0]
    else:
        with pytest.raises(quantkit.CheckpointError, match=f"{name} is a Git LFS"):
            quantkit.convert(copy, tmp_path / "out", "bf16")


def test_thousands_of_digits_are_no_number(copy):
    edit_json(copy / "config.json", hidden_size="9" * 5000)
    edit_json(copy / "tokenizer_config.json", added_tokens_decoder={"9" * 5000: {"content": "<new>"}})
    assert found(copy) == {"invalid-config": ["config.json"]}


def test_an_allowed_code_that_the_source_does_not_have(llama, tmp_path, convert):
    _, report = convert(changed(llama, tmp_path / "in", pad_token_id=400), "bf16", allow=["token-out-of-range", "typo"])
    assert [each.split()[1] for each in report.warnings if each.startswith("--allow")] == ["typo"]


def test_truncation_left_on(copy, convert):
    edit_json(copy / "tokenizer.json", truncation={"max_length": 512, "strategy": "LongestFirst"})
    assert (only(copy).code, only(copy).severity) == ("tokenizer-truncates", "warning")
    assert "512" in convert(copy, "int8")[1].warnings[0]


def test_stop_tokens(llama, copy, tmp_path):
    assert only(changed(llama, tmp_path / "in", eos_token_id=None)).code == "stop-token-missing"
    edit_json(copy / "tokenizer.json", added_tokens=[{"id": 300, "content": "<|eot_id|>", "special": True}])
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}<|eot_id|>")
    assert (only(copy).code, only(copy).subject, only(copy).severity) == ("stop-token-missing", "<|eot_id|>", "warning")
    (copy / "generation_config.json").write_text('{"eos_token_id": [2, 300]}')
    assert found(copy) == {}


def test_a_tied_model_with_a_head_of_its_own(llama, tmp_path):
    assert only(changed(llama, tmp_path / "differs", tie_word_embeddings=True)).code == "tied-head-differs"
    rows = tiny.randn(20_000, 256)
    tensors, settings = {EMBEDDING: rows, "lm_head.weight": rows.clone()}, {"vocab_size": 20_000}
    assert found(changed(llama, tmp_path / "same", tensors, tie_word_embeddings=True, **settings), deep=True) == {}
    tensors["lm_head.weight"][200, 0] += 1  # as when only one added token was trained
    source = changed(llama, tmp_path / "nearly", tensors, tie_word_embeddings=True, **settings)
    assert only(source).code == "tied-head-differs"


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", [f"{WEIGHT}_scale_inv", "model.norm.weight", EMBEDDING])
def test_deep_finds_values_that_are_not_finite(llama8, tmp_path, name, value):
    tensor = tiny.load(llama8)[name]
    tensor.view(-1)[-1] = value
    source = changed(llama8, tmp_path / "in", {name: tensor})
    assert (found(source), found(source, deep=True, max_memory="2MB")) == (
        {},
        {"not-finite": [name.removesuffix("_scale_inv")]},
    )


def test_deep_finds_a_weight_that_was_never_written(llama, tmp_path):
    finding = only(changed(llama, tmp_path / "in", {WEIGHT: torch.zeros(256, 512).bfloat16()}), deep=True)
    assert (finding.code, finding.severity) == ("all-zero", "warning")


def test_deep_finds_a_false_claim_of_ue8m0(llama8, tmp_path, convert):
    source = changed(llama8, tmp_path / "in", quantization_config=BLOCK | {"scale_fmt": "ue8m0"})
    assert found(source) == {}
    assert len(found(source, deep=True)["scale-not-power-of-two"]) == 14
    assert found(convert(source, "fp8-block:ue8m0")[0], deep=True) == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_zero_kv_scales_are_found_and_never_carried_over(llama8, tmp_path, convert, dtype):
    scales = {f"model.layers.{n}.self_attn.{x}_scale": torch.full((1,), n, dtype=dtype) for n in (0, 1) for x in "kv"}
    source = changed(llama8, tmp_path / "in", scales)
    assert found(source, deep=True) == {"scale-not-positive": [f"{LAYER}.self_attn.{x}_scale" for x in "kv"]}
    assert not quantkit.validate(source, deep=True).ok
    folder, report = convert(source, "ct-fp8:block")
    assert {each.name for each in report.dropped} == scales.keys()
    assert found(folder, deep=True) == {}


def test_an_output_that_fails_is_not_published(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(fp8_block, "skip_list", lambda selection: ["lm_head"])
    with pytest.raises(quantkit.CheckpointError, match=r"nothing was written.*down_proj"):
        quantkit.convert(llama, tmp_path / "out", "fp8-block", skip=["down_proj"])
    assert not (tmp_path / "out").exists()


def test_the_command(llama, llama8, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run("validate", llama).stdout.startswith("OK: no findings")
    result = run("validate", llama8, "--engine", "vLLM", "--tp", 4)
    assert result.exit_code == 1
    assert "error tensor-parallel: model.layers.0.self_attn.q_proj and 1 more" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    report = json.loads(run("validate", llama8, "--tp", 4, "--json").stdout)
    assert report["ok"] is False
    assert report["findings"][0].keys() >= {"severity", "code", "subject", "message", "remedy"}
    for flags in (["--engine", "tgi"], ["--tp", 0], ["--engine", "transformers", "--tp", 2]):
        assert run("validate", llama, *flags).exit_code == 2
