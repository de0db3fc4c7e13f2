"""Merging PEFT adapters, judged by PEFT's own forward pass."""

import json
import random
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkit
from quantkit.io.adapter import AdapterConfig
from tests.support import language, llama_cpp, tiny
from tests.support.adapters import load, logits, make_adapter, require
from tests.support.gguf_models import generate

pytestmark = pytest.mark.slow
Q, ALL = {"target_modules": ["q_proj"]}, {"target_modules": "all-linear"}
STACKS = {**Q, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "r": 3}
PATTERNS = {"rank_pattern": {"q_proj": 3, r"layers\.1\..*up_proj": 17}, "alpha_pattern": {"^model.layers.0.*": 20.5}}
TIED, UNTIED = ("mistral", True), ("mistral", False)
GROWN = {"vocabulary": 640}
KINDS = {
    "all linear layers": (TIED, ALL, True),
    "rank and alpha patterns": (UNTIED, ALL | PATTERNS, False),
    "rsLoRA": (UNTIED, ALL | {"use_rslora": True}, False),
    "DoRA": (UNTIED, ALL | {"use_dora": True}, False),
    "DoRA on the embedding": (UNTIED, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, False),
    "a tied embedding": (TIED, {"target_modules": ["embed_tokens"]}, False),
    "a tied head": (TIED, {"target_modules": ["lm_head"]}, False),
    "a tied head, grown": (TIED, {"target_modules": ["lm_head"]} | GROWN, False),
    "tied factors": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "grown": (TIED, Q | GROWN, True),
    "grown and untied": (UNTIED, Q | GROWN, False),
    "saved norms": (TIED, Q | {"modules_to_save": ["input_layernorm", "mlp"]}, True),
    "a name of no module saved": (TIED, Q | {"modules_to_save": ["score", "layernorm"]}, True),
    "a saved router": (("mixtral", False), Q | {"modules_to_save": ["gate"]}, False),
    "a saved embedding": (TIED, Q | {"modules_to_save": ["embed_tokens"]}, False),
    "a saved head, grown": (TIED, Q | {"modules_to_save": ["lm_head"]} | GROWN, False),
    "both saved": (TIED, Q | {"modules_to_save": ["embed_tokens", "lm_head"]} | GROWN, False),
    "both saved, tied": (TIED, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "tokens": (TIED, Q | {"trainable_token_indices": [40, 7, 300]}, True),
    "new tokens": (TIED, Q | {"trainable_token_indices": [7, 639]} | GROWN, True),
    "tokens of an untied model": (UNTIED, Q | {"trainable_token_indices": [40, 7]}, False),
    "tokens by module": (TIED, Q | {"trainable_token_indices": {"embed_tokens": [40, 7], "lm_head": [9]}}, False),
    "tokens alone": (TIED, {"kind": "TrainableTokensConfig", "token_indices": [40, 7]}, True),
    "tokens and an adapted head": (TIED, {"target_modules": ["lm_head"], "trainable_token_indices": [40, 7]}, False),
    "biases": (("qwen2", False), Q | {"bias": "all"}, False),
    "Conv1D": (("gpt2", True), ALL, True),
    "DoRA on Conv1D": (("gpt2", True), ALL | {"use_dora": True}, True),
    "fused projections": (("phi3", False), ALL, False),
    "experts that are stored apart": (("mixtral", False), STACKS, False),
    "one stack and the router": (("mixtral", False), Q | {"target_parameters": ["down_proj", "gate.weight"]}, False),
    "stacks": (("granitemoe", False), STACKS, False),
    "transposed, interleaved stacks": (("gpt-oss", False), STACKS | {"alpha_pattern": {"experts.down_proj": 2}}, False),
    "transposed stacks": (("llama4", False), STACKS, False),
    "a vision model": (("qwen2vl", False), ALL, False),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    @cache
    def base(name, is_tied):
        return generate(name, tmp_path_factory.mktemp("base") / name, tie_word_embeddings=is_tied)

    return base


@pytest.fixture(scope="module")
def plain(bases, tmp_path_factory):
    """A base, an adapter on all its linear layers and on some tokens, and PEFT's merge of the two in float32."""
    base, folder = bases(*TIED), tmp_path_factory.mktemp("plain")
    model = make_adapter(base, folder / "tuned", **ALL, use_dora=True, trainable_token_indices=[40, 7, 300])
    shutil.copytree(base, folder / "merged", ignore=shutil.ignore_patterns("*.safetensors"))
    model.merge_and_unload().save_pretrained(folder / "merged")
    return base, folder / "tuned", folder / "merged"


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain[1], tmp_path / "adapter")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_has_the_logits_of_peft(kind, bases, tmp_path, convert):
    model, settings, stays_tied = KINDS[kind]
    expected = logits(make_adapter(base := bases(*model), adapter := tmp_path / "adapter", **settings))
    folder, report = convert(adapter, "fp32", max_memory="2MB")
    torch.testing.assert_close(logits(load(folder)), expected, atol=2e-3, rtol=1e-3)
    assert (logits(load(base)) - expected[..., : load(base).lm_head.out_features]).abs().max() > 0.05
    assert tiny.config_of(folder).get("tie_word_embeddings", False) == stays_tied
    assert report.notes[0] == f"The adapter {adapter} is merged into {base}."
    assert quantkit.diff(adapter, folder).relative_error < 1e-6


@pytest.mark.parametrize(
    ("version", "inputs_first", "alone"),
    [
        (None, True, True),
        ("0.18.1", True, True),
        ("0.19.0", True, True),
        ("0.19.1", False, True),
        ("0.18.1", False, False),
    ],
)
def test_a_square_stack_follows_the_other_stack_or_else_the_release_of_peft(
    tmp_path, convert, version, inputs_first, alone
):
    """The early releases took Mixtral's stacks as today's does where a module says that it is transposed."""
    model = load(base := generate("mixtral", tmp_path / "base", hidden_size=128, intermediate_size=64))
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = inputs_first
    settings = STACKS | {"target_parameters": ["mlp.experts.gate_up_proj"]} if alone else STACKS
    expected = logits(make_adapter(base, adapter := tmp_path / "adapter", model=model, **settings))
    edit(adapter / "adapter_config.json", peft_version=version)
    torch.testing.assert_close(logits(load(convert(adapter, "fp32")[0])), expected, atol=2e-3, rtol=1e-3)


def test_an_output_in_the_adapters_folder_does_not_take_its_place(plain, adapter, convert):
    quantkit.convert(adapter, adapter / "tuned.gguf", "gguf:q4_0")
    assert quantkit.diff(plain[2], convert(adapter, "fp32")[0]).relative_error < 1e-6


def test_a_new_eos_token_stops_generation_and_an_inner_template_stays(plain, adapter, convert, tmp_path):
    base = shutil.copytree(plain[0], tmp_path / "base")
    edit(base / "tokenizer_config.json", chat_template="the base's")
    edit(base / "generation_config.json", eos_token_id=77)
    tokenizer = language.tokenizer(eos_token="<|im_end|>")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(adapter)
    (base / "chat_template.jinja").unlink(missing_ok=True)
    files = tiny.files_of(convert(base, "bf16", lora=adapter)[0])
    assert json.loads(files["generation_config.json"])["eos_token_id"] == [tokenizer.eos_token_id, 77]
    assert json.loads(files["tokenizer_config.json"])["chat_template"] == "the base's"


@pytest.mark.parametrize("to", ["fp8-block", "gguf:q8_0", "gguf:q4_0", "int8"])
def test_any_format_gets_the_merged_weights_in_any_memory(plain, convert, to):
    base, adapter, merged = plain
    arguments = {"calibrate": None, "name": "tuned"}
    (ours, _), (theirs, _) = convert(base, to, lora=adapter, **arguments), convert(merged, to, **arguments)
    assert quantkit.diff(theirs, ours).relative_error < 0.02 < 0.2 < quantkit.diff(base, ours).relative_error
    assert tiny.files_of(convert(adapter, to, max_memory="200kB", **arguments)[0]) == tiny.files_of(ours)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quantized", [False, True])
def test_dora_and_tokens_by_their_formulas_on_each_device(llama, llama8, tmp_path, convert, device, quantized):
    base, embedding = llama8 if quantized else llama, "model.embed_tokens"
    weights = {name: each.float() for name, each in tiny.load(convert(base, "fp32")[0]).items()}
    (rows, columns), tokens = weights[f"{tiny.DOWN}.weight"].shape, [9, 200]
    a, b, norms = tiny.randn(5, columns).float(), tiny.randn(rows, 5).float(), tiny.randn(rows).float()
    new_rows = tiny.randn(2, rows).float()
    tensors = {"lora_A.weight": a, "lora_B.weight": b, "lora_magnitude_vector": norms}
    tensors = {f"{tiny.DOWN}.{key}": each for key, each in tensors.items()}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(tensors | {f"{embedding}.trainable_tokens_delta": new_rows}, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 5, "lora_alpha": 150, "use_dora": True, "trainable_token_indices": tokens}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merged = weights[f"{tiny.DOWN}.weight"] + 30 * b @ a
    weights[f"{tiny.DOWN}.weight"] = merged * (norms / merged.norm(dim=1))[:, None]
    weights[f"{embedding}.weight"][tokens] = new_rows
    whole, banded = (convert(base, "fp32", lora=adapter, device=device, max_memory=each)[0] for each in ("2GB", "1MB"))
    torch.testing.assert_close(tiny.load(whole), weights, atol=1e-8, rtol=1e-4)
    assert tiny.files_of(whole) == tiny.files_of(banded)


def test_the_runner_and_calibration_get_the_adapter(plain, convert, tmp_path):
    base, adapter, merged = plain
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:3000])
    scoring = {"text": text, "context": 64, "baseline": merged}
    assert quantkit.perplexity(base, lora=adapter, max_memory="1MB", **scoring).kl < 1e-6
    assert quantkit.perplexity(adapter, **scoring).warnings[0] == f"The adapter {adapter} is merged into {base}."
    answers = [quantkit.generate(each, "Hi", raw=True, max_tokens=8).text for each in (adapter, merged, base)]
    assert answers[0] == answers[1] != answers[2]
    calibrated = (convert(each, "gguf:q4_0", calibrate=text, calibration_context=64)[0] for each in (adapter, merged))
    ours, theirs = (quantkit.perplexity(each, **scoring).kl for each in calibrated)
    assert ours == pytest.approx(theirs, rel=0.3)


@pytest.mark.parametrize("quantized", ["fp8-block", "gguf:q8_0"])
def test_a_quantized_base_is_not_copied_past_the_adapter(plain, convert, quantized):
    base, adapter, merged = plain
    folder, _ = convert(convert(base, quantized)[0], quantized, lora=adapter)
    assert quantkit.diff(merged, folder).relative_error < 0.05


@pytest.mark.parametrize(
    ("to", "skip"), [("ct-fp8", ()), ("ct-fp8", ["experts"]), ("gguf:q8_0", ()), ("bf16", ())], ids=str
)
@pytest.mark.parametrize("name", ["granitemoe", "llama4"])
def test_adapted_stacks_are_stored_as_others_are(bases, tmp_path, convert, name, to, skip):
    make_adapter(bases(name, False), adapter := tmp_path / "adapter", **STACKS)
    merged, _ = convert(adapter, "fp32")
    ours, theirs = (convert(each, to, skip=skip)[0] for each in (adapter, merged))
    assert quantkit.diff(theirs, ours).relative_error < 0.01
    assert to.startswith("gguf") or tiny.load(ours).keys() == tiny.load(theirs).keys()


def test_the_adapters_tokenizer_and_template_replace_the_bases(plain, adapter, convert, tmp_path):
    base = shutil.copytree(plain[0], tmp_path / "base")
    (base / "chat_template.jinja").write_text("the base's")
    (base / "added_tokens.json").write_text("{}")
    (base / "README.md").write_text("---\nlicense: mit\nbase_model: a/b\n---\nThe base scores 99.")
    assert (convert(base, "bf16", lora=adapter)[0] / "chat_template.jinja").read_text() == "the base's"
    language.with_tokenizer(adapter)
    edit(adapter / "tokenizer_config.json", chat_template="the adapter's", name_or_path="/home/someone/base")
    files = tiny.files_of(convert(base, "bf16", lora=adapter)[0])
    assert files["tokenizer.json"] == (adapter / "tokenizer.json").read_bytes()
    assert json.loads(files["tokenizer_config.json"])["chat_template"] == "the adapter's"
    assert not {"chat_template.jinja", "added_tokens.json", "adapter_config.json"} & files.keys()
    assert b"license: mit" in files["README.md"] and b"scores" not in files["README.md"]
    assert json.loads(files["quantkit.json"])["adapter"] == "adapter"
    assert not any(word in content for content in files.values() for word in (b"someone", str(tmp_path).encode()))


def test_an_adapter_and_its_base_on_the_hub(plain, adapter, hub, convert):
    base, tuned = hub.publish(plain[0], "base"), hub.publish(adapter)
    edit(adapter / "adapter_config.json", base_model_name_or_path="owner/model", revision="base")
    expected = tiny.load(convert(plain[0], "bf16", lora=plain[1])[0])
    for source, arguments in (("owner/model", {"stream": True}), ("owner/model@base", {"lora": "owner/model"})):
        folder, report = convert(source, "bf16", **arguments)
        tiny.assert_same(tiny.load(folder), expected)
        assert report.notes[0] == f"The adapter owner/model@{tuned} is merged into owner/model@{base}."
    assert "base_model: owner/model" in (folder / "README.md").read_text()


def test_a_pickled_adapter_with_a_wrappers_names(plain, adapter, convert):
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    torch.save({f"_orig_mod.{name}": each for name, each in tensors.items()}, file.with_suffix(".bin"))
    file.unlink()
    assert quantkit.diff(plain[2], convert(adapter, "fp32")[0]).relative_error < 1e-6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "has the method IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"r": 4}, "its rank should be 4"),
        ({"use_dora": False}, "calls for lora_A, lora_B"),
        ({"rank_pattern": {"(?i)q_proj": 4}}, "rank_pattern"),
        ({"trainable_token_indices": [1, 2]}, r"trainable_tokens_delta is \[3, \d+\] in the adapter"),
        ({"trainable_token_indices": [1, 2, 5000]}, "trains token 5,000"),
        ({"base_model_name_or_path": None}, "names no base model.*--lora"),
        ({"base_model_name_or_path": "/content/models/base"}, "/content/models/base, which is neither.*--lora"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_merged_is_refused(adapter, convert, settings, message):
    edit(adapter / "adapter_config.json", **settings)
    with pytest.raises(quantkit.CheckpointError, match=message):
        convert(adapter, "bf16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name: name.replace("layers.1.", "layers.9."), r"layers\.9\..* the base has no such weight"),
        (lambda name: name.replace("0.mlp.up_proj.lora_B", "0.mlp.up_proj.lora_C"), r"up_proj\.lora_C\.weight is"),
        (lambda name: name.replace("0.mlp.up_proj.lora_B", "0.mlp.other.lora_B"), "whose config calls for"),
    ],
)
def test_no_tensor_is_skipped(adapter, convert, change, message):
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({change(name): each.clone() for name, each in tensors.items()}, file)
    with pytest.raises(quantkit.CheckpointError, match=message):
        convert(adapter, "bf16")


@pytest.mark.parametrize(
    ("model", "module", "lost"),
    [
        (UNTIED, "lm_head", "lm_head.weight"),
        (TIED, "lm_head", "lm_head.weight"),
        (TIED, "embed_tokens", "model.embed_tokens.weight"),
        (TIED, "mlp", "model.layers.1.mlp.up_proj.weight"),
        (("mixtral", False), "input_layernorm", "model.layers.0.input_layernorm.weight"),
    ],
    ids=str,
)
def test_a_saved_module_without_its_tensors_is_refused_as_in_peft(bases, tmp_path, convert, model, module, lost):
    make_adapter(base := bases(*model), adapter := tmp_path / "adapter", **Q, modules_to_save=[module])
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if not name.endswith(lost)}, file)
    with pytest.raises(KeyError, match=lost):
        require("peft").PeftModel.from_pretrained(load(base), adapter)
    with pytest.raises(quantkit.CheckpointError, match=f"lists {module} in modules_to_save, and .* has no {lost}"):
        convert(adapter, "bf16")


def test_patterns_are_matched_as_in_peft():
    get_pattern_key = require("peft").utils.other.get_pattern_key
    rng, words = random.Random(0), ["a", "b", "ab", "a_b", "1", "11"]
    for _ in range(200):
        names = [".".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(30)]
        forms = (rng.choice(["{}", "{}", "{}", "^{}", "{}.*", ".{}", "({})"]).format(name) for name in names[:12])
        ranks = {pattern: number for number, pattern in enumerate(forms, 10)}
        config = AdapterConfig(peft_type="LORA", rank_pattern=ranks)
        assert [config.rank(name) for name in names] == [ranks.get(get_pattern_key(ranks, name), 8) for name in names]


def test_a_wrong_base_a_nan_and_a_model_in_place_of_an_adapter(plain, adapter, convert, tmp_path):
    other = generate("mistral", tmp_path / "other", intermediate_size=32, tie_word_embeddings=True)
    with pytest.raises(quantkit.CheckpointError, match=r"mlp.\w+_proj.weight is \[.*in the adapter and \[.*32.*--lora"):
        convert(other, "bf16", lora=adapter)
    with pytest.raises(quantkit.CheckpointError, match="is not a PEFT adapter"):
        convert(plain[0], "bf16", lora=other)
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"][0, 0] = torch.nan
    save_file({name: each.clone() for name, each in tensors.items()}, file)
    with pytest.raises(quantkit.CheckpointError, match=r"layers\.1\.mlp\.up_proj\.weight.*NaN"):
        convert(adapter, "gguf:q8_0")


def test_llama_cpp_says_what_an_adapter_was_taught(smollm2, tmp_path):
    peft = require("peft")
    from transformers import AutoTokenizer

    prompt, answer = "The lighthouse keeper's cat is named", " Quillabine the Third."
    torch.manual_seed(0)
    model = peft.get_peft_model(load(smollm2), peft.LoraConfig(target_modules=["v_proj", "down_proj"], lora_alpha=16))
    ids = AutoTokenizer.from_pretrained(smollm2)(prompt + answer, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam((each for each in model.parameters() if each.requires_grad), 2e-3)
    for _ in range(15):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    quantkit.convert(tmp_path / "adapter", file := tmp_path / "tuned.gguf", "gguf:q4_k_m")
    assert prompt + answer in llama_cpp.complete(file, prompt, 12)
