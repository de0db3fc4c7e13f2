"""`convert --calibrate` and `imatrix` on whole models."""

import json
import re
from functools import partial

import gguf
import numpy as np
import pytest
import torch

import quantkit
from quantkit.calibration import observer, snapshots, writer
from quantkit.calibration.calibrator import Calibrator
from quantkit.calibration.corpus import METHODS
from quantkit.runner.store import WeightStore
from tests.cli.test_cli import run
from tests.support import gguf_models, language, llama_cpp, oracles, tiny
from tests.support.calibrating import SAMPLE, kl, windows_of, write_text
from tests.support.validating import changed, found

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text"))


@pytest.fixture
def calibrate(convert, text):
    return lambda source, to, **arguments: convert(source, to, **{"calibrate": text} | SAMPLE | arguments)


@pytest.mark.parametrize("to", ["gguf:q4_0", "gguf:q2_k", "fp8-block:ue8m0", "ct-fp8:tensor", "int8"])
def test_calibration_lowers_the_kl_divergence_at_the_same_size(trained, convert, calibrate, text, to):
    skip = ["embed_tokens"]  # the embedding is not calibrated, and its error would hide the gain
    (plain, _), (folder, report) = convert(trained, to, skip=skip), calibrate(trained, to, skip=skip)
    assert kl(folder, trained, text, weights_only=True) < 0.6 * kl(plain, trained, text, weights_only=True)
    assert quantkit.inspect(folder).bytes == quantkit.inspect(plain).bytes
    assert found(folder, deep=True) == {}
    done = report.calibration
    assert (done.tokens, done.calibrated, done.plain) == (2048, 15 if "gguf" in to else 14, [])  # GGUF has the head
    if to != "int8":
        errors = {each.name: each.relative_error for each in quantkit.diff(trained, folder).tensors}
        assert {name: errors[name] for name in report.tensor_errors} == pytest.approx(report.tensor_errors, rel=1e-3)


def test_qep_lowers_it_further(trained, calibrate, text):
    plain, better = (
        calibrate(trained, "gguf:q2_k", skip=["embed_tokens"], calibration_method=each)[0] for each in METHODS
    )
    assert kl(better, trained, text) < 0.97 * kl(plain, trained, text)


@pytest.mark.parametrize("name", ["gpt2", "qwen35moe", "deepseek3", "gemma3n", "phi3"])
def test_qep_follows_fused_transposed_and_hybrid_layers(name, tmp_path, convert, calibrate, text):
    source = gguf_models.generate(name, tmp_path / "in")
    plain, better = (calibrate(source, "gguf:q4_0", calibration_method=each)[0] for each in METHODS)
    changed_names = [each.name for each in quantkit.diff(plain, better).tensors if each.relative_error]
    assert any(re.search(r"\.1\..*(q_proj|q_b_proj|qkv|c_attn)", name) for name in changed_names)
    assert not any(re.search("o_proj|down_proj|c_proj", name) for name in changed_names)
    assert kl(better, source, text) < 1.1 * kl(plain, source, text)


def test_a_cpu_with_bf16_instructions_calibrates_as_well(trained, calibrate, text, monkeypatch):
    kls = []
    for is_fast in (False, True):
        monkeypatch.setattr("quantkit.runner.model.has_bf16_instructions", lambda is_fast=is_fast: is_fast)
        kls.append(kl(calibrate(trained, "gguf:q4_0", skip=["embed_tokens"], device="cpu")[0], trained, text))
    assert kls[0] != kls[1] == pytest.approx(kls[0], rel=0.2)


def test_requantizing_wins_back_some_of_the_second_rounding(trained, convert, calibrate, text):
    first, _ = convert(trained, "fp8-block")
    plain, better = (each(first, "fp8-block:ue8m0")[0] for each in (convert, calibrate))
    assert kl(better, first, text, weights_only=True) < 0.6 * kl(plain, first, text, weights_only=True)


def test_an_importance_matrix_within_a_memory_limit(trained, tmp_path, text, monkeypatch):
    held, bands = [], WeightStore.bands
    monkeypatch.setattr(
        WeightStore, "bands", lambda store, matrix: held.append(store._cached_bytes) or bands(store, matrix)
    )
    settings = {"text": text, "context": 64, "windows": 2, "device": "cpu"}
    assert quantkit.imatrix(trained, tmp_path / "free.gguf", **settings).warnings == []
    assert any(held)
    held.clear()
    [warning] = quantkit.imatrix(trained, tmp_path / "tight.gguf", max_memory="1kB", **settings).warnings
    assert "--windows" in warning and set(held) == {0}
    assert (tmp_path / "tight.gguf").read_bytes() == (tmp_path / "free.gguf").read_bytes()


@pytest.mark.parametrize("name", ["llama-llama3", "mixtral", "qwen2moe", "qwen35", "phi3", "gpt2", "deepseek3"])
def test_each_tensor_gets_the_inputs_that_llama_cpp_gives_it(name, tmp_path, text):
    source = gguf_models.generate(name, tmp_path / "in")
    model, ours, theirs = (tmp_path / f"{each}.gguf" for each in ("model", "ours", "theirs"))
    quantkit.convert(source, model, "gguf:f32")
    text = tmp_path / "text.txt"
    text.write_text(language.TRAINING_TEXT[:540])
    report = quantkit.imatrix(source, ours, text=text, context=128, windows=4, device="cpu")
    assert report.tokens == 512
    quantkit.convert(source, tmp_path / "weighted.gguf", "gguf:q4_0", imatrix=ours)

    flags = "-c", 128, "-t", 1, "--chunks", 4, "--process-output", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    llama_cpp.run("llama-imatrix", "-m", model, "-f", text, "-o", theirs, *flags)
    llama_cpp.run("llama-quantize", "--imatrix", ours, model, tmp_path / "out.gguf", "iq4_nl", 1)
    ours, theirs = ({t.name: t.data for t in gguf.GGUFReader(each).tensors} for each in (ours, theirs))
    shared = [key for key in theirs if not any(word in key for word in ("gate_inp", "_k_b", "_v_b"))]
    shared = [key for key in shared if key.endswith((".in_sum2", ".counts"))]  # the rest is only for statistics
    assert len(shared) >= 16
    for key in shared:
        assert np.linalg.norm(ours[key].ravel() - theirs[key].ravel()) < 0.02 * np.linalg.norm(theirs[key]), key


@pytest.mark.parametrize("name", ["gpt2", "qwen35moe", "deepseek3", "gemma3"])
def test_reordered_and_stacked_tensors_gain_too(name, tmp_path, convert, calibrate, text):
    source = gguf_models.generate(name, tmp_path / "in")
    plain, (folder, report) = convert(source, "gguf:q5_0")[0], calibrate(source, "gguf:q5_0")
    assert kl(folder, source, text) < 0.95 * kl(plain, source, text)
    assert all("experts" in each.name for each in report.calibration.plain)


def without_routing(name, stacked, tmp_path):
    """Return a mixture whose first layer routes every token to the same experts, so that two get none."""
    source = oracles.generate(name, tmp_path / "made", lively=True, save_original_format=not stacked)
    tensors = tiny.load(source)
    for key in [key for key in tensors if key.endswith(("0.mlp.gate.weight", "0.feed_forward.router.weight"))]:
        tensors[key][:] = 0
    return language.with_tokenizer(changed(source, tmp_path / "in", tensors))


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_that_are_never_chosen_get_other_tokens(stacked, tmp_path, convert, calibrate):
    source = without_routing("qwen3-moe", stacked, tmp_path)
    (plain, _), (folder, report) = convert(source, "ct-fp8"), calibrate(source, "ct-fp8")
    before, after = tiny.dequantized(plain), tiny.dequantized(folder)
    experts = [key for key in after if ".experts." in key]
    assert experts and not any(before[key].equal(after[key]) for key in experts)
    assert (report.calibration.plain, report.calibration.calibrated) == ([], len(tiny.quantized_modules(folder)))
    assert tiny.error_between(after, before, experts) < 0.08


def test_unused_experts_that_cannot_be_run_alone_are_reported(tmp_path, convert, calibrate):
    source = without_routing("llama4", True, tmp_path)
    (plain, _), (folder, report) = convert(source, "ct-fp8"), calibrate(source, "ct-fp8")
    uncalibrated = {each.name for each in report.calibration.plain}
    before, after = tiny.dequantized(plain), tiny.dequantized(folder)
    experts = [key for key in after if ".experts." in key]
    assert uncalibrated == {key for key in experts if before[key].equal(after[key])}
    assert len([key for key in uncalibrated if "layers.0" in key]) == 6
    assert any("fewer than 128 tokens" in warning for warning in report.warnings)
    assert report.calibration.calibrated + len(uncalibrated) == len(tiny.quantized_modules(folder))
    assert tiny.error_between(after, before, experts) < 0.08


def test_the_bytes_do_not_depend_on_the_run_or_the_memory_limit(tmp_path, calibrate):
    source = language.with_tokenizer(oracles.generate("qwen3-moe", tmp_path / "in", lively=True))
    expected = tiny.files_of(calibrate(source, "int8", options={"kv_cache": "fp8"})[0])
    folder, report = calibrate(source, "int8", options={"kv_cache": "fp8"}, max_memory="3MB")
    assert tiny.files_of(folder) == expected
    assert any("--max-memory is below" in warning for warning in report.warnings)
    assert json.loads(expected["quantkit.json"])["calibration"]["text"] == "text.txt"


@pytest.mark.parametrize(
    ("to", "options", "method"),
    [
        ("int8", {}, "gptq"),
        ("gguf:q4_k_m", {}, "gptq"),
        ("gguf:q4_0", {}, "qep"),
        ("ct-fp8:tensor", {"activations": "static"}, "gptq"),
    ],
)
@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_run_resumes(trained, tmp_path, text, calibrate, monkeypatch, to, options, method, failure):
    expected, whole = calibrate(trained, to, options=options, calibration_method=method)
    encode, encoded = writer.Writer.encode, []

    def fail_in_the_second_layer(self, job, *arguments):
        encoded.append(job.source.name)
        if len(encoded) == 10:
            raise failure
        return encode(self, job, *arguments)

    monkeypatch.setattr(writer.Writer, "encode", fail_in_the_second_layer)
    arguments = {"calibrate": text, "options": options, "calibration_method": method, **SAMPLE}
    with pytest.raises((KeyboardInterrupt, quantkit.OutputError)):
        quantkit.convert(trained, tmp_path / "out", to, **arguments)
    report = quantkit.convert(trained, tmp_path / "out", to, **arguments)
    assert tiny.files_of(tmp_path / "out") == tiny.files_of(expected)
    assert report.resumed_bytes > 0
    assert set(encoded[:9]).isdisjoint(encoded[10:])
    assert (report.calibration, report.relative_error) == (whole.calibration, pytest.approx(whole.relative_error))


@pytest.mark.parametrize(
    ("name", "to", "arguments", "skips"),
    [
        ("llama-llama3", "int8", {"options": {"kv_cache": "fp8"}}, True),
        ("llama-llama3", "gguf:q4_0", {"calibration_method": "qep"}, True),
        ("gemma3n", "gguf:q4_0", {}, False),  # its layers share keys and values
    ],
)
def test_a_resumed_run_skips_finished_layers(name, to, arguments, skips, tmp_path, text, calibrate, monkeypatch):
    source = gguf_models.generate(name, tmp_path / "in")
    expected, whole = calibrate(source, to, **arguments)
    run_batches, visits = Calibrator._run_batches, []

    def fail_once_in_the_second_layer(self, layer, *others, **keywords):
        visits.append(layer.name)
        if layer.name.endswith("layers.1") and visits.count(layer.name) == 1:
            raise KeyboardInterrupt
        run_batches(self, layer, *others, **keywords)

    monkeypatch.setattr(Calibrator, "_run_batches", fail_once_in_the_second_layer)
    monkeypatch.setattr(snapshots, "_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(source, tmp_path / "out", to, calibrate=text, **SAMPLE, **arguments)
    report = quantkit.convert(source, tmp_path / "out", to, calibrate=text, **SAMPLE, **arguments)
    assert sum(each.endswith("layers.0") for each in visits) == (1 if skips else 2)
    assert tiny.files_of(tmp_path / "out") == tiny.files_of(expected)
    assert report.calibration == whole.calibration


@pytest.fixture
def stopped_at_snapshot(trained, tmp_path, text, calibrate, monkeypatch):
    """Returns the call that resumes the run, and the folder of an uninterrupted one."""

    def interrupt(done, total):
        if list(tmp_path.glob("out/.*/hidden-states*")):
            raise KeyboardInterrupt

    expected, _ = calibrate(trained, "ct-fp8")
    convert = partial(quantkit.convert, trained, tmp_path / "out", "ct-fp8", calibrate=text, **SAMPLE)
    monkeypatch.setattr(snapshots, "_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        convert(progress=interrupt)
    return convert, expected


def test_a_snapshot_is_refused_if_the_other_arguments_differ(stopped_at_snapshot, tmp_path, monkeypatch):
    convert, expected = stopped_at_snapshot
    monkeypatch.setattr(snapshots, "_other_arguments", lambda layer: [])
    with pytest.raises(quantkit.OutputError, match=r"were deleted\. The same command continues"):
        convert()
    assert convert().resumed_bytes > 0
    assert tiny.files_of(tmp_path / "out") == tiny.files_of(expected)


def test_a_damaged_snapshot_is_not_used(stopped_at_snapshot, tmp_path):
    convert, expected = stopped_at_snapshot
    [file] = tmp_path.glob("out/.*/hidden-states*")
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(4096))
    assert any("was damaged" in each for each in convert().warnings)
    assert tiny.files_of(tmp_path / "out") == tiny.files_of(expected)


def test_the_inputs_that_wait_for_a_hessian_stay_within_its_estimate():
    stats, held = observer.InputStats(8, torch.device("cpu")), []
    for rows in [1] * 3000 + [5000, 7, 1016, 1]:
        stats.add_to_hessian(torch.ones(rows, 8))
        held.append(4 * 8 * 8 + sum(each.nbytes for each in stats._waiting))
    assert 0.99 < max(held) / observer.hessian_bytes(8, torch.float32) <= 1
    assert stats.take_hessian().equal(torch.full((8, 8), 9024.0))


def test_progress_moves_while_the_text_passes_through_a_layer(trained, tmp_path, text, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(writer.Writer, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(
            trained, tmp_path / "out", "ct-fp8", calibrate=text, progress=lambda done, _: seen.append(done), **SAMPLE
        )
    assert seen == sorted(seen) and len(set(seen)) > 2


def test_another_text_starts_over(trained, tmp_path, text):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quantkit.convert(trained, tmp_path / "out", "int8", calibrate=text, progress=interrupt, **SAMPLE)
    (tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:2100])
    report = quantkit.convert(trained, tmp_path / "out", "int8", calibrate=tmp_path / "text.txt", **SAMPLE)
    assert report.resumed_bytes == 0
    assert any("--calibrate changed" in warning for warning in report.warnings)


@pytest.mark.parametrize("source_format", ["bf16", "ct-fp8:tensor"])
def test_static_scales_cover_what_transformers_computes(trained, convert, calibrate, text, source_format):
    source, _ = convert(trained, source_format)
    folder, report = calibrate(source, "ct-fp8:tensor", options={"activations": "static", "kv_cache": "fp8"})
    model, largest = (
        oracles.load(source if source_format == "bf16" else convert(source, "fp32")[0], dtype=torch.float32),
        {},
    )
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, args, key=f"{name}.input_scale": largest.update({key: args[0]}))
    for index, layer in enumerate(model(windows_of(text), use_cache=True).past_key_values.layers):
        largest |= {
            f"model.layers.{index}.self_attn.{x}_scale": getattr(layer, y) for x, y in (("k", "keys"), ("v", "values"))
        }
    stored = tiny.load(folder)
    assert report.calibration.static_scales == len(largest) == 18
    for name, values in largest.items():
        assert 448 * stored[name].item() == pytest.approx(values.abs().max().item(), rel=0.03), name
    for engine in ("vllm", "sglang", "transformers"):
        assert found(folder, engine=engine, deep=True) == {}
    assert language.distance(oracles.logits(oracles.load(folder, dequantize=False)), oracles.logits(model)) < 0.08
    assert "static" in quantkit.perplexity(folder, context=64, windows=1).activations


def test_static_scales_reach_every_expert_and_leave_out_what_never_runs(tmp_path, calibrate):
    source = oracles.generate("qwen3-moe", tmp_path / "made", lively=True)
    extra = {
        "model.layers.0.mlp.gate.weight": torch.zeros(4, 256).bfloat16(),
        "mtp.0.o_proj.weight": tiny.randn(256, 256),
    }
    source = language.with_tokenizer(changed(source, tmp_path / "in", extra))
    folder, _ = calibrate(source, "ct-fp8:tensor", options={"activations": "static", "kv_cache": "fp8"})
    assert "mtp.0.o_proj" not in tiny.quantized_modules(folder)
    assert found(folder, engine="vllm", deep=True).keys() == {"all-zero"}
    assert "mtp.0.o_proj.weight" in [each.name for each in calibrate(source, "ct-fp8")[1].calibration.plain]


@pytest.mark.parametrize(
    ("to", "arguments", "words"),
    [
        ("fp16", {}, "would change nothing"),
        ("gguf:q4_0", {"imatrix": "x"}, "one of the two"),
        ("ct-fp8", {"options": {"activations": "static"}}, "ct-fp8:tensor"),
        ("int8", {"calibration_windows": 0}, "--calibration-windows"),
        ("int8", {"calibrate": None}, "belong to --calibrate"),
        ("int8", {"calibration_method": "awq"}, "takes gptq or qep"),
        ("int8", {"calibration_method": "qep"}, "smoothing=0"),
        ("int8", dict.fromkeys(["calibrate", *SAMPLE]) | {"calibration_method": "qep"}, "belongs to --calibrate"),
        ("int8", {"windows": 3}, "--calibration-windows"),
    ],
)
def test_wrong_usage(trained, calibrate, to, arguments, words):
    with pytest.raises(quantkit.UsageError, match=words):
        calibrate(trained, to, **arguments)


@pytest.mark.parametrize("options", [{"kv_cache": "fp8"}, {"smoothing": 0.5}])
def test_options_that_need_text(trained, convert, options):
    with pytest.raises(quantkit.UsageError, match=r"measured on text.* --calibrate"):
        convert(trained, "int8", options=options)


def test_a_source_that_cannot_be_run_leaves_nothing(llama, trained, tmp_path, calibrate):
    with pytest.raises(quantkit.CheckpointError, match="no tokenizer"):
        calibrate(llama, "int8")
    for name, words in (
        ("input_layernorm", "in model.layers.1 are not finite"),
        ("mlp.down_proj", "down_proj.weight holds NaN"),
    ):
        tensor = tiny.load(trained)[key := f"model.layers.1.{name}.weight"]
        tensor.view(-1)[5] = torch.nan
        with pytest.raises(quantkit.CheckpointError, match=words):
            calibrate(language.with_tokenizer(changed(trained, tmp_path / name, {key: tensor})), "int8")
    assert not list(tmp_path.glob("out*"))


def test_the_commands(trained, tmp_path, text, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--to", "int8", "--calibrate", text, "--calibration-context", 128
    assert "Would write" in run("convert", trained, "out", *flags, "--dry-run").stdout
    result = run("convert", trained, "out", *flags)
    assert "14 weights, 14 smoothed, on 16 windows of 128" in result.stdout
    assert "only 16 of 128 windows" in result.stderr

    command = "imatrix", trained, "--text", text, "--context", 128
    assert json.loads(run(*command, "--json").stdout)["file"] == str(tmp_path / "imatrix.gguf")
    assert "--overwrite" in run(*command).stderr
    assert "Wrote" in run(*command, "--overwrite").stdout
    assert "not an importance matrix" in run(*command, "out/model.safetensors", "--overwrite").stderr
