"""`--to int8` with no flag: the short smoothing pass on the built-in text, on every path that leads to it."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers as hf

import quantkit
from quantkit.calibration.smoothing_pass import measure_smoothing
from quantkit.calibration.smoothing_text import built_in_corpus
from quantkit.formats.base import Request
from quantkit.formats.registry import find_target, open_checkpoint
from quantkit.io.source import resolve
from quantkit.runner.text import read_text
from tests.support import every_family, gguf_models, language, oracles, tiny
from tests.support.calibrating import kl, with_outliers, write_text
from tests.support.gguf_models import sizes
from tests.support.validating import changed

pytestmark = pytest.mark.slow

WAYS_ON = "int8:w8a16.*--calibrate none"


@pytest.fixture(scope="module")
def loud(trained, tmp_path_factory):
    return with_outliers(trained, tmp_path_factory.mktemp("outliers") / "model")


@pytest.fixture
def smooth(convert):
    return partial(convert, to="int8", calibrate=None, device="cpu")


def test_outlier_channels_do_no_harm_by_default(loud, smooth, convert, tmp_path):
    (folder, report), (plain, _) = smooth(loud), convert(loud, "int8", calibrate="none")
    assert (report.calibration.smoothed, report.calibration.calibrated) == (14, 0)
    assert (report.options, report.warnings, report.notes) == ({"smoothing": 0.5}, [], [])
    assert json.loads((folder / "quantkit.json").read_text())["calibration"]["text"] == "the built-in text"
    text = write_text(tmp_path)
    assert kl(folder, loud, text) < 0.2 * kl(plain, loud, text)
    served = oracles.logits(oracles.load(folder, dequantize=False))
    assert language.distance(served, oracles.logits(oracles.load(loud))) < 0.03


@pytest.mark.real
def test_smollm2_loses_little_as_served(smollm2, smooth):
    """Plain rounding has a KL of about 0.026."""
    assert quantkit.perplexity(smooth(smollm2)[0], baseline=smollm2, context=256, windows=1, device="cpu").kl < 0.012


def test_plain_rounding_runs_nothing_and_records_nothing(llama, convert):
    folder, report = convert(llama, "int8", calibrate="none")
    assert (report.calibration, "ruins some models" in report.notes[0]) == (None, True)
    provenance = json.loads((folder / "quantkit.json").read_text())
    assert (provenance["options"], "calibration" in provenance) == ({}, False)
    before, after = tiny.load(llama), tiny.load(folder)
    assert all(after[name].equal(before[name]) for name in before if "norm" in name)
    tiny.assert_same(tiny.load(convert(llama, "int8", calibrate=None, options={"smoothing": 0})[0]), after)
    assert tiny.files_of(convert(llama, "ct-fp8", calibrate="none")[0]) == tiny.files_of(convert(llama, "ct-fp8")[0])


def test_the_bytes_are_the_same_in_any_budget_and_after_a_resume(loud, smooth, tmp_path):
    def interrupt(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    run = partial(quantkit.convert, loud, tmp_path / "resumed", "int8", device="cpu")
    with pytest.raises(KeyboardInterrupt):
        run(max_memory="300kB", progress=interrupt)
    assert run(max_memory="3MB").resumed_bytes
    assert tiny.files_of(tmp_path / "resumed") == tiny.files_of(smooth(loud)[0])


def test_a_dry_run_gives_the_exact_size_without_torch(loud, smooth, tmp_path):
    code = "import quantkit, sys; r = quantkit.convert(*sys.argv[1:], 'int8', dry_run=True)\n"
    code += "print(r.bytes_out, 'torch' in sys.modules)"
    found = subprocess.run([sys.executable, "-c", code, loud, tmp_path / "dry"], capture_output=True, text=True)
    assert found.stdout.split() == [str(smooth(loud)[1].bytes_out), "False"], found.stderr


def test_a_streamed_source_is_smoothed_alike(hub, loud, smooth):
    hub.publish(loud)
    folder, report = smooth("owner/model", stream=True)
    assert "fetches the weights too" in report.notes[0]
    tiny.assert_same(tiny.load(folder), tiny.load(smooth(loud)[0]))


@pytest.mark.parametrize("first", ["int8:w8a16", "fp8-block", "gguf:bf16"])
def test_a_source_in_another_format_is_smoothed(trained, smooth, convert, first):
    folder, report = smooth(source := convert(trained, first)[0])
    assert report.calibration.smoothed == 14
    expected = oracles.logits(oracles.load(convert(source, "fp32")[0], dtype=torch.float32))
    assert language.distance(oracles.logits(oracles.load(folder, dtype=torch.float32)), expected) < 0.015


def test_an_int8_source_is_copied_unless_smoothing_is_asked_for(trained, smooth, convert):
    plain, _ = convert(trained, "int8", calibrate="none")
    folder, report = smooth(plain)
    tiny.assert_same(tiny.load(folder), tiny.load(plain))
    assert "int8 already" in report.notes[0]
    assert smooth(plain, options={"smoothing": 0.5})[1].calibration.smoothed == 14


def test_a_vision_models_text_layers_are_smoothed_and_its_tower_is_untouched(tmp_path, smooth):
    source = language.with_tokenizer(oracles.generate("llava", tmp_path / "in", lively=True))
    folder, report = smooth(source)
    assert report.calibration.smoothed == 14
    before, after = tiny.load(source), tiny.load(folder)
    assert all(after[name].equal(before[name]) for name in before if "vision_tower" in name or "projector" in name)
    assert language.distance(*(oracles.logits(oracles.load(each)) for each in (folder, source))) < 0.08


@pytest.mark.parametrize("kind", ["whisper", "mbart"])
def test_an_encoder_decoder_is_smoothed_and_computes_the_same(kind, tmp_path, smooth, convert):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    settings = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    settings |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    ids, auto = torch.arange(3, 35)[None], hf.AutoModelForSeq2SeqLM
    inputs = {"input_ids": ids}
    if kind == "whisper":
        settings |= {"max_source_positions": 100, "max_target_positions": 64, "begin_suppress_tokens": None}
        inputs, auto = {"input_features": 30 * tiny.randn(1, 80, 200).float()}, hf.AutoModelForSpeechSeq2Seq
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.for_model(kind, d_model=64, vocab_size=320, init_std=0.1, **settings))
    for name, parameter in model.named_parameters():
        parameter.data[3::17] *= 3 if "layer_norm.weight" in name or "v_proj.weight" in name else 1
    model.save_pretrained(tmp_path / "in")
    folder, report = smooth(language.with_tokenizer(tmp_path / "in"))
    assert report.calibration.smoothed == 12  # of 16: all but both fc2, and cross-attention's keys and values

    def error(output):
        found = auto.from_pretrained(convert(output, "fp32")[0])
        return language.distance(*(each(**inputs, decoder_input_ids=ids).logits for each in (found, model.eval())))

    assert error(folder) < 2 * error(convert(tmp_path / "in", "int8", calibrate="none")[0])


@pytest.mark.parametrize(
    "kind", ["ctrl", "ernie4_5_vl_moe", "gemma3n_text", "glm4_moe_lite", "qwen2_audio", "qwen2_moe"]
)
def test_the_factors_alone_leave_a_models_logits_unchanged(kind, tmp_path):
    model = every_family.tiny_model(kind)
    for name, parameter in model.named_parameters():
        parameter.data[3::17] *= 4 if any(each in name for each in ("norm", "v_proj", "up_proj")) else 1
    model.save_pretrained(folder := tmp_path / "in")
    checkpoint = open_checkpoint(resolve(language.with_tokenizer(folder)))
    int8, variant = find_target("int8")
    transfers = int8.layout(
        checkpoint, Request(variant, int8.options(), (), None, allow=("module-unsupported", "mostly-unquantized"))
    ).transfers
    smoothed = measure_smoothing(checkpoint, transfers, built_in_corpus(), 0.5, "cpu", 1 << 30)
    assert smoothed.report.smoothed or kind == "ctrl"  # whose head is tied to an embedding that is named w
    tensors = tiny.load(folder)
    for name, (*stored, offset) in smoothed.rescalings.items():
        rows, columns = (torch.frombuffer(bytearray(each), dtype=torch.float32) if each else 1 for each in stored)
        tensors[name] = (((tensors[name] + offset) * columns).t() * rows).t() - offset
    changed_model = type(model).from_pretrained(tiny.save(tmp_path / "out", tensors, tiny.config_of(folder)))
    assert language.distance(every_family.logits(changed_model), every_family.logits(model)) < 1e-4


def test_a_reward_model_needs_no_head_to_be_smoothed(tmp_path, smooth):
    hf.LlamaForSequenceClassification(hf.LlamaConfig(**oracles.TEXT, num_labels=1)).save_pretrained(tmp_path / "in")
    assert smooth(language.with_tokenizer(tmp_path / "in"))[1].calibration.smoothed == 14


def test_a_short_context_gets_several_windows(trained, tmp_path, smooth):
    source = tiny.save(tmp_path / "in", tiny.load(trained), tiny.config_of(trained), max_position_embeddings=64)
    done = smooth(language.with_tokenizer(source, bos=True))[1].calibration
    assert (done.windows, done.context, done.smoothed) == (4, 64, 14)


def test_what_cannot_be_smoothed_is_refused_with_the_ways_on(llama, trained, tmp_path, smooth):
    settings = {key: value for key, value in sizes.BASE.items() if key != "rope_theta"} | {"num_hidden_layers": 1}
    post_norm = gguf_models.generate("", tmp_path / "olmo2", hf.AutoConfig.for_model("olmo2", **settings))
    unknown = language.with_tokenizer(tiny.save(tmp_path / "unknown", tiny.llama(), model_type="brand_new"))
    for source, flags, cause in (
        (llama, {}, "no tokenizer"),
        (llama, {"dry_run": True}, "no tokenizer"),
        (unknown, {}, "does not define"),
        (post_norm, {"skip": ["o_proj", "down_proj"]}, "No layer has"),
    ):
        with pytest.raises(quantkit.CheckpointError, match=f"{cause}.*{WAYS_ON}"):
            smooth(source, **flags)
    assert not list(tmp_path.glob("out*"))
    with pytest.raises(quantkit.UsageError, match="one of the two"):
        smooth(trained, calibrate="none", options={"smoothing": 0.5})


def test_a_weight_that_is_not_finite_is_named(trained, tmp_path, smooth):
    name = "model.layers.1.mlp.down_proj.weight"
    weight = tiny.load(trained)[name]
    weight[3, 5] = torch.nan
    with pytest.raises(quantkit.CheckpointError, match=name):
        smooth(language.with_tokenizer(changed(trained, tmp_path / "in", {name: weight})))


def test_the_built_in_text_is_not_the_one_that_check_scores():
    scored = read_text(None).content
    passages = built_in_corpus().datasets[0].documents
    assert not [
        each[start:][:30] for each in passages for start in range(len(each) - 30) if each[start:][:30] in scored
    ]
