"""Every architecture against llama.cpp and transformers, in both directions."""

import json
from functools import cache

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from tokenizers import Regex, Tokenizer, pre_tokenizers

import quantkit
from quantkit.architectures.gguf import lookup
from quantkit.architectures.registry import built_in_families
from tests.support import gguf_models, language, llama_cpp, oracles, tiny
from tests.support.gguf_models import MODELS, generate, rewritten, sizes
from tests.support.vocabularies import LLAMA3

CONTEXT, CHUNKS = 256, 2  # llama.cpp rounds a context up to 256, and picks rope factors by that
TEXT = language.HELD_OUT_TEXT[:2000].encode("ascii", "ignore").decode()


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text(TEXT)
    return file


@pytest.fixture(scope="module", params=MODELS)
def pair(request, tmp_path_factory):
    """A source, and the same as F32 GGUF."""
    folder = tmp_path_factory.mktemp(request.param)
    source = generate(request.param, folder / "source")
    quantkit.convert(source, folder / "model.gguf", "gguf:f32")
    return source, folder / "model.gguf"


@cache
def scores_of(folder):
    """Return transformers' log-probabilities and losses, for the tokens that llama-perplexity scores."""
    tokens = hf.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    windows = [tokens[start : start + CONTEXT] for start in range(0, CHUNKS * CONTEXT, CONTEXT)]
    return language.log_probabilities(oracles.load(folder, dtype=torch.float32), windows, CONTEXT // 2)


def in_transformers(folder):
    return scores_of(folder)[1].mean().exp().item()


def assert_same_logits(file, source, text):
    """Nearly every token must agree. A rounding error can send a few to another expert."""
    expected = scores_of(source)[0].numpy()
    found, _ = llama_cpp.log_probabilities(file, text, CONTEXT, CHUNKS)
    errors = np.abs(found - np.maximum(expected, expected.max(1, keepdims=True) - 16)).max(1)
    assert np.quantile(errors, 0.95) < 0.02 < 0.5 < expected.std(1).mean()


@pytest.mark.slow
def test_llama_cpp_gives_the_logits_of_transformers(pair, text):
    source, file = pair
    assert_same_logits(file, source, text)


@pytest.mark.slow
def test_the_runner_does_too(pair, text):
    source, file = pair
    report = quantkit.perplexity(file, text=text, context=CONTEXT, windows=CHUNKS, protocol="llama.cpp", device="cpu")
    assert report.perplexity == pytest.approx(in_transformers(source), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("to", ["gguf:bf16", "gguf:f32"])
def test_back_to_bf16_gives_the_same_tensors_and_config(pair, to, convert):
    source, _ = pair
    file, _ = convert(source, to)
    assert quantkit.diff(source, file).relative_error < 1e-8
    back, _ = convert(file, "bf16")
    assert tiny.config_of(back) == tiny.config_of(source)
    found, expected = (oracles.load(each).state_dict() for each in (back, source))
    tiny.assert_same(found, expected)
    if not any(tensor.ndim == 3 and "experts" in name for name, tensor in tiny.load(source).items()):
        tiny.assert_same(tiny.load(back), tiny.load(source))


@pytest.mark.slow
def test_a_file_with_only_the_standard_keys_becomes_the_same_model(pair, tmp_path, convert):
    source, file = pair
    back, report = convert(rewritten(file, tmp_path / "foreign.gguf"), "fp32")
    assert [each for each in report.warnings if "AutoTokenizer" not in each] == []
    assert in_transformers(back) == pytest.approx(in_transformers(source), rel=1e-4)


@pytest.mark.slow
def test_quantized_files_load_in_llama_cpp_and_keep_their_blocks(pair, text, tmp_path):
    source, _ = pair
    quantkit.convert(source, tmp_path / "a.gguf", "gguf:q8_0")
    assert llama_cpp.perplexity(tmp_path / "a.gguf", text, CONTEXT, CHUNKS) == pytest.approx(
        in_transformers(source), rel=0.1
    )
    again = quantkit.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", "gguf:q8_0")
    assert all(change.copied for change in again.changes if change.target == "q8_0")
    first, second = (gguf_models.tensors_of(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert all(first[name].data.tobytes() == second[name].data.tobytes() for name in first if "ssm_a" not in name)


@pytest.mark.slow
def test_a_mix_has_the_types_that_llama_quantize_chooses(pair, tmp_path):
    source, file = pair
    assert gguf_models.planned_types(source, "q4_k_m", tmp_path) == llama_cpp.chosen_types(file, "q4_k_m")


@pytest.mark.slow
def test_llama_cpp_applies_every_nvfp4_scale(pair, text, tmp_path):
    """It would ignore a scale in silence. The rest of the difference comes from its rounding of activations."""
    quantkit.convert(pair[0], file := tmp_path / "a.gguf", "gguf:nvfp4")
    quantkit.convert(file, decoded := tmp_path / "b.gguf", "gguf:f32", options={"mmproj": "none"})
    assert "NVFP4" in gguf_models.types_of(file).values()
    found, expected = (llama_cpp.log_probabilities(each, text, 32, 1)[0] for each in (file, decoded))
    assert np.median(np.abs(found - expected).mean(1)) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", {"rope_theta": 330.0}),
        ("llama-llama3", {"rope_parameters": sizes.LLAMA3 | {"high_freq_factor": 4.0}}),
        ("gemma3", {"sliding_window": 17}),
        *(("granite", {key: 1.2 * value}) for key, value in sizes.GRANITE.items()),
    ],
)
def test_these_models_show_a_slightly_wrong_setting(name, change, tmp_path):
    right, wrong = generate(name, tmp_path / "right"), generate(name, tmp_path / "wrong", **change)
    assert in_transformers(wrong) != pytest.approx(in_transformers(right), rel=2e-3)


@pytest.mark.slow
def test_the_model_that_llama_cpp_knows_by_its_depth_has_a_window(text, tmp_path, convert):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = gguf_models.config_of("exaone4", num_hidden_layers=64, sliding_window=16, layer_types=None, **narrow)
    quantkit.convert(source := generate("", tmp_path / "in", config), file := tmp_path / "ours.gguf", "gguf:f32")
    assert_same_logits(file, source, text)
    back = tiny.config_of(convert(rewritten(file, tmp_path / "foreign.gguf"), "bf16")[0])
    assert (back["sliding_window"], back["layer_types"]) == (16, config.layer_types)


@pytest.mark.slow
def test_phimoe_needs_leave_to_differ_and_differs_only_as_the_message_says(text, tmp_path, convert, monkeypatch):
    rope = sizes.longrope(16) | {"long_factor": [2.0] * 16, "short_factor": [2.0] * 16, "rope_theta": 300.0}
    settings = {"attention_bias": True, "lm_head_bias": True, "num_local_experts": 4}
    settings["rope_parameters"] = rope | {"short_mscale": 1.2, "long_mscale": 1.2}
    source = generate("", tmp_path / "in", hf.AutoConfig.for_model("phimoe", **sizes.BASE | settings))
    with pytest.raises(quantkit.CheckpointError, match=r"RMSNorm.*SparseMixer.*model-differs"):
        convert(source, "gguf:f32")
    quantkit.convert(source, file := tmp_path / "ours.gguf", "gguf:f32", allow=["model-differs"])
    back, _ = convert(rewritten(file, tmp_path / "foreign.gguf"), "fp32")
    assert in_transformers(back) == pytest.approx(in_transformers(source), rel=1e-4)

    def top_two(scores, *_, **__):
        best = scores.topk(2)
        return best.values.softmax(-1), best.indices

    monkeypatch.setattr("transformers.models.phimoe.modeling_phimoe.sparsemixer", top_two)
    monkeypatch.setattr(
        torch.nn.LayerNorm,
        "forward",
        lambda self, x: torch.rms_norm(x, x.shape[-1:], self.weight, self.eps) + self.bias,
    )
    scores_of.cache_clear()
    assert_same_logits(file, source, text)


def test_the_table_covers_every_architecture():
    written = set(map(architecture_of, MODELS))
    assert {each.name for each in built_in_families() if each.in_gguf} - written == {"phimoe"}
    assert len(written) >= 40


def architecture_of(name):
    return lookup.for_config(lookup.language_config(gguf_models.config_of(name).to_dict()), name).name


def test_a_stored_head_counts_although_the_config_ties_it(text, tmp_path):
    source = edited("qwen2", tmp_path / "in", tie_word_embeddings=True)
    quantkit.convert(source, tmp_path / "out.gguf", "gguf:f32")
    expected = pytest.approx(in_transformers(generate("qwen2", tmp_path / "untied")), rel=1e-3)
    assert llama_cpp.perplexity(tmp_path / "out.gguf", text, CONTEXT, CHUNKS) == expected


@pytest.mark.slow
def test_other_spellings_that_llama_cpp_takes(text, tmp_path, convert):
    quantkit.convert(generate("qwen35moe", tmp_path / "in"), file := tmp_path / "ours.gguf", "gguf:f32")
    stored = gguf_models.tensors_of(file)
    halves = {
        f"blk.{i}.ffn_gate_up_exps.weight": [f"blk.{i}.ffn_{x}_exps.weight" for x in ("gate", "up")] for i in range(3)
    }
    fused = {name: np.concatenate([stored[each].data for each in pair], axis=1) for name, pair in halves.items()}
    gone = ("quantkit.", *(each for pair in halves.values() for each in pair))
    old_key = {"qwen35moe.rope.scale_linear": 4.0}
    other = rewritten(file, tmp_path / "other.gguf", lambda key: not key.startswith(gone), fused, **old_key)
    back, _ = convert(other, "fp32")
    assert in_transformers(back) == pytest.approx(llama_cpp.perplexity(other, text, CONTEXT, CHUNKS), rel=1e-3)
    config = tiny.config_of(back)  # in the older spelling too
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (300, 4)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granite", {"granite.expert_count": 4}),
        ("granite", {"granite.rope.scaling.finetuned": False}),
        ("olmo2", {"olmo2.attention.sliding_window": 16}),
    ],
)
def test_a_file_of_a_related_family_under_the_same_architecture_is_refused(name, keys, tmp_path):
    quantkit.convert(generate(name, tmp_path / "in"), file := tmp_path / "ours.gguf", "gguf:f32")
    with pytest.raises(quantkit.CheckpointError, match="Convert from the original"):
        quantkit.inspect(rewritten(file, tmp_path / "other.gguf", **keys))


def test_a_granite_file_may_give_its_kv_heads_for_each_layer(tmp_path, convert):
    quantkit.convert(generate("granite", tmp_path / "in"), file := tmp_path / "ours.gguf", "gguf:f32")
    key = "granite.attention.head_count_kv"
    other = rewritten(
        file, tmp_path / "other.gguf", lambda each: each != key and "quantkit" not in each, **{key: [2, 2]}
    )
    assert tiny.config_of(convert(other, "bf16")[0])["num_key_value_heads"] == 2


@pytest.mark.parametrize(
    ("name", "split", "use_regex", "pre"),
    [
        ("granite", pre_tokenizers.Digits(individual_digits=True), True, "smollm"),  # the same rule as "refact"
        ("olmo2", pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True), False, "dbrx"),
    ],
)
def test_the_pre_tokenizer_of_the_published_models_is_accepted(name, split, use_regex, pre, tmp_path):
    source = generate(name, tmp_path / "in")
    tokenizer = Tokenizer.from_file(path := str(source / "tokenizer.json"))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, byte_level])
    tokenizer.save(path)
    quantkit.convert(source, tmp_path / "out.gguf", "gguf:f32")
    assert gguf.GGUFReader(tmp_path / "out.gguf").fields["tokenizer.ggml.pre"].contents() == pre


def edited(name, folder, **changes):
    generate(name, folder)
    (folder / "config.json").write_text(json.dumps(tiny.config_of(folder) | changes))
    return folder


GENERAL = ["unexpected-tensor", "missing-tensor", "wrong-shape", "missing-head"]  # what any format refuses first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "words"),
    gguf_models.REFUSED,
)
def test_what_llama_cpp_would_run_differently_is_refused(name, changes, words, tmp_path):
    with pytest.raises(quantkit.CheckpointError, match=words):
        quantkit.convert(edited(name, tmp_path / "in", **changes), tmp_path / "out.gguf", "gguf", allow=GENERAL)
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "differ beyond 256 tokens"),
        ("deepseek2", {"norm_topk_prob": True}, "transformers ignores"),
        ("deepseek3", {"num_hidden_layers": 1}, "multi-token prediction"),
    ],
)
def test_what_differs_only_sometimes_draws_a_warning(name, changes, words, tmp_path):
    report = quantkit.convert(edited(name, tmp_path / "in", **changes), tmp_path / "out.gguf", "gguf", dry_run=True)
    assert any(words in warning for warning in report.warnings)


def test_float32_state_stays_float32(tmp_path, convert):
    source = generate("deepseek3", tmp_path / "source")
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    tensors = tiny.load(source) | {name: torch.linspace(0, 0.1, 8)}
    folder = language.with_tokenizer(tiny.save(tmp_path / "in", tensors, tiny.config_of(source)), merges=[("Ġ", "t")])
    tiny.assert_same(tiny.load(convert(convert(folder, "gguf:bf16")[0], "bf16")[0]), tensors)
