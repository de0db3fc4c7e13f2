"""Perplexity, the comparison with a baseline, its gate, and `convert --check`."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch

import quantkit
from quantkit.encodings.scaled import SCALES, Scaled
from quantkit.runner.model import Runner
from tests.cli.test_cli import run
from tests.support import language, oracles, tiny

TEXT = language.HELD_OUT_TEXT[:1000].encode("ascii", "ignore").decode() + " <s> é\n\n"
SCALE = "model.layers.1.mlp.down_proj.weight_scale_inv"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


def edited(source, folder, name, change, **settings):
    tensors = tiny.load(source)
    change(tensors[name])
    return language.with_tokenizer(tiny.save(folder, tensors, tiny.config_of(source), **settings))


def cut(tokens, size, first=()):
    return [[*first, *tokens[start : start + size]] for start in range(0, len(tokens), size)]


@pytest.mark.parametrize("bos", [False, True])
def test_the_full_protocol(trained, text, tmp_path, bos):
    folder = language.with_tokenizer(shutil.copytree(trained, tmp_path / "model"), bos=bos)
    windows = cut(language.tokenizer().encode(TEXT), 96 - bos, [1] * bos)
    assert len(windows[-1]) < 96
    report = quantkit.perplexity(folder, text=text, context=96, device="cpu")
    assert report.perplexity == pytest.approx(language.perplexity(folder, windows), rel=1e-5)
    assert report.perplexity < 40  # of 320 by chance
    assert (report.tokens, report.windows) == (sum(len(each) - 1 for each in windows), len(windows))
    assert (report.smoke_check, report.streamed, report.dtype, report.activations) == (False, False, "float32", None)
    assert quantkit.perplexity(folder, text=text, context=96, windows=3).tokens == 3 * 95


@pytest.mark.parametrize("bos", [False, True])
def test_the_protocol_of_llama_cpp(trained, text, tmp_path, bos):
    folder = language.with_tokenizer(shutil.copytree(trained, tmp_path / "model"), bos=bos)
    encode = language.tokenizer().encode
    tokens = [1] * bos + [token for character in TEXT[:-1] for token in encode(character)]  # <s> is three of them
    context = len(tokens) // 4
    windows = [[1, *each[1:]] if bos else each for each in cut(tokens, context)[:4]]
    _, losses = language.log_probabilities(oracles.load(folder, dtype=torch.float32), windows, context // 2)
    report = quantkit.perplexity(folder, text=text, context=context, protocol="llama.cpp", device="cpu")
    assert report.tokens == len(losses) == 4 * (context - context // 2 - 1)
    assert report.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-5)
    spread = math.sqrt(losses.var(correction=0) / (len(losses) - 1))
    assert report.stderr == pytest.approx(report.perplexity * spread, rel=1e-4)


def test_the_comparison_with_a_baseline(trained, text, tmp_path):
    folder = edited(trained, tmp_path / "other", f"{tiny.DOWN}.weight", lambda weight: weight.mul_(0.5))
    windows = cut(language.tokenizer().encode(TEXT), 64)[:8]
    (ours, our_loss), (theirs, their_loss) = (
        language.log_probabilities(oracles.load(each, dtype=torch.float32), windows) for each in (folder, trained)
    )
    report = quantkit.perplexity(folder, text=text, baseline=trained, context=64, windows=8, device="cpu")
    rise = our_loss - their_loss
    assert report.baseline_perplexity == pytest.approx(their_loss.mean().exp().item(), rel=1e-5)
    assert report.increase_percent == pytest.approx(100 * rise.mean().expm1().item(), rel=1e-3)
    error = 100 * rise.mean().exp() * rise.std() / math.sqrt(len(rise))
    assert report.increase_stderr_percent == pytest.approx(error.item(), rel=1e-3)
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert report.kl == pytest.approx(kl.item(), rel=1e-3)
    assert report.top1_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).double().mean().item())
    assert report.top1_agreement < 0.99
    assert report.passed is None


@pytest.mark.slow
@pytest.mark.parametrize("to", ["bf16", "fp8-block:ue8m0", "ct-fp8:tensor", "int8"])
def test_streamed_and_resident_runs_agree(trained, text, convert, to):
    folder, _ = convert(trained, to)
    arguments = {"text": text, "baseline": trained, "context": 64, "device": "cpu"}
    resident = quantkit.perplexity(folder, **arguments)
    for max_memory in ("1GB", "4MB"):  # one pass; then several, with less memory than a layer's weights
        streamed = quantkit.perplexity(folder, max_memory=max_memory, **arguments)
        assert (resident.streamed, streamed.streamed, streamed.warnings) == (False, True, [])
        assert streamed.perplexity == pytest.approx(resident.perplexity, rel=2e-4)
        assert streamed.baseline_perplexity == pytest.approx(resident.baseline_perplexity, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_a_scale_per_tensor_does_not_depend_on_the_batch(name, text, tmp_path, convert):
    source = language.with_tokenizer(oracles.generate(name, tmp_path / "in", lively=True))
    folder, _ = convert(source, "ct-fp8:tensor", skip=["layers.0", "o_proj"])
    together, alone = (
        quantkit.perplexity(folder, text=text, context=32, device="cpu", max_memory=size) for size in (None, "3MB")
    )
    assert together.perplexity == pytest.approx(alone.perplexity, rel=2e-5)


@pytest.mark.slow
def test_weights_that_do_not_fit_are_streamed_unasked(trained, monkeypatch):
    monkeypatch.setattr("quantkit.runner.memory.free_memory", lambda device: 3_000_000)
    assert quantkit.perplexity(trained, context=32, windows=2, device="cpu").streamed
    [warning] = quantkit.perplexity(trained, context=32, windows=1, max_memory="200kB").warnings
    assert "--max-memory is too low" in warning


@pytest.mark.slow
def test_the_report_says_whether_activations_were_quantized(trained, convert):
    folder, _ = convert(trained, "int8")
    served, plain = (
        quantkit.perplexity(folder, baseline=trained, context=128, windows=4, weights_only=only, device="cpu")
        for only in (False, True)
    )
    assert (served.activations, served.weights_only, served.smoke_check) == ("int8 per token", False, True)
    assert (plain.activations, plain.weights_only) == (None, True)
    assert served.kl > 1.5 * plain.kl > 0


@pytest.mark.slow
def test_a_corrupted_scale_fails_the_gate(trained, text, convert, tmp_path):
    intact, _ = convert(trained, "fp8-block")
    corrupt = edited(intact, tmp_path / "corrupt", SCALE, lambda scales: scales[0, 0].mul_(64))
    gate = ("--baseline", trained, "--text", text, "--context", 64, "--max-increase", "2%")
    passed, failed = (run("perplexity", folder, *gate, "--json") for folder in (intact, corrupt))
    assert (passed.exit_code, json.loads(passed.stdout)["passed"]) == (0, True)
    assert (failed.exit_code, json.loads(failed.stdout)["passed"]) == (1, False)
    assert "--max-increase allows 2%" in failed.stderr
    assert "FAILS the limit of 2%" in run("perplexity", corrupt, *gate).stdout
    assert quantkit.diff(trained, corrupt).tensors[0].name == "model.layers.1.mlp.down_proj.weight"


@pytest.mark.slow
@pytest.mark.parametrize("max_memory", [None, "1GB"])
@pytest.mark.parametrize(
    ("to", "name", "value", "place"),
    [
        ("fp8-block", SCALE, math.nan, r"model\.layers\.1 \(at mlp\.down_proj\)"),
        # Rounding the next matmul's inputs to integers must not swallow it.
        ("int8", "model.layers.0.mlp.up_proj.weight_scale", math.nan, r"model\.layers\.0 \(at mlp\.up_proj\)"),
        ("int8", "model.layers.0.input_layernorm.weight", math.inf, r"model\.layers\.0 \(at input_layernorm\)"),
        ("bf16", "lm_head.weight", math.nan, "lm_head"),
    ],
)
def test_a_result_that_is_not_finite_names_its_layer(trained, convert, tmp_path, to, name, value, place, max_memory):
    broken = edited(convert(trained, to)[0], tmp_path / "broken", name, lambda tensor: tensor.view(-1)[0].fill_(value))
    for model, baseline in ((broken, None), (trained, broken)):
        with pytest.raises(quantkit.CheckpointError, match=f"broken is not finite.* first in {place}"):
            quantkit.perplexity(model, baseline=baseline, context=32, windows=2, max_memory=max_memory)


def test_unreliable_scores_give_warnings(trained, tmp_path):
    broken = edited(trained, tmp_path / "broken", "lm_head.weight", lambda head: head.neg_())
    bad_score, short = quantkit.perplexity(trained, baseline=broken, context=32, windows=1, max_increase=1).warnings
    assert "broken is worse than a uniform guess" in bad_score
    assert "31 tokens proves little" in short


def test_a_perplexity_that_overflows_is_a_failure(trained, tmp_path):
    broken = edited(trained, tmp_path / "broken", "lm_head.weight", lambda head: head.mul_(1e5))
    with pytest.raises(quantkit.CheckpointError, match="overflows"):
        quantkit.perplexity(broken, context=32, windows=1)


def test_files_as_windows_saves_them(trained, text, tmp_path):
    expected = quantkit.perplexity(trained, text=text, context=64)
    folder = shutil.copytree(trained, tmp_path / "model")
    for file in (text, *folder.glob("*.json")):
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert quantkit.perplexity(folder, text=text, context=64).perplexity == expected.perplexity


@pytest.mark.parametrize(
    ("content", "arguments", "code", "words"),
    [
        (b"", [], 1, "too short"),
        ("café".encode("cp1252"), [], 1, "Save it as UTF-8"),
        ("some text".encode("utf-16-le"), [], 1, "UTF-16"),
        (None, [], 1, "No such file"),
        (b"some text", ["--protocol", "llama.cpp"], 1, "two windows of 512"),
        (b"some text", ["--context", "4096"], 1, "2048 positions"),
        (b"some text", ["--context", "1"], 2, "--context"),
        (b"some text", ["--windows", "0"], 2, "--windows"),
        (b"some text", ["--protocol", "gguf"], 2, "full or llama.cpp"),
        (b"some text", ["--max-increase", "1"], 2, "--baseline"),
        (b"some text", ["--baseline", "x", "--max-increase", "nan"], 2, "percentage"),
        (b"some text", ["--device", "cuda:99"], 1, "--device cpu"),
    ],
)
def test_errors(trained, tmp_path, content, arguments, code, words):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = run("perplexity", trained, "--text", tmp_path / "text", *arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert words in result.stderr


def test_tokenizers_must_exist_fit_and_agree(trained, llama, tmp_path):
    with pytest.raises(quantkit.CheckpointError, match="has no tokenizer"):
        quantkit.perplexity(llama)
    warning, *_ = quantkit.perplexity(llama, baseline=trained, context=16, windows=1).warnings
    assert f"that of {trained} was used" in warning
    other = language.with_tokenizer(shutil.copytree(trained, tmp_path / "other"), bos=True)
    with pytest.raises(quantkit.CheckpointError, match="tokenize differently"):
        quantkit.perplexity(other, baseline=trained)
    language.with_tokenizer(other, words=[f"w{i}" for i in range(99)], extra_special_tokens=["ferry"])
    with pytest.raises(quantkit.CheckpointError, match="id 358, but the embedding has only 320 rows"):
        quantkit.perplexity(other)


@pytest.mark.slow
def test_convert_checks_before_it_publishes(trained, text, convert, tmp_path):
    window = {"text": text, "context": 64}
    report = quantkit.convert(
        trained, tmp_path / "out", "int8", calibrate="none", check=True, html=tmp_path / "page.html", **window
    )
    afterwards = quantkit.perplexity(tmp_path / "out", baseline=trained, max_memory="2GB", **window)
    assert (report.check.passed, report.check.kl, report.check.format) == (True, afterwards.kl, "int8")
    assert f"{afterwards.kl:.5f}" in (tmp_path / "page.html").read_text("utf-8")
    assert tiny.files_of(tmp_path / "out") == tiny.files_of(convert(trained, "int8")[0])


@pytest.mark.slow
def test_a_failed_check_leaves_the_destination_as_it_was(trained, convert, tmp_path, monkeypatch):
    folder, _ = convert(trained, "int8")
    before = tiny.files_of(folder)
    encode = Scaled.encode_arrays

    def faulty(self, source, out, *rest):
        sums = encode(self, source, out, *rest)
        out.parts[SCALES][:] *= -1
        return sums

    monkeypatch.setattr(Scaled, "encode_arrays", faulty)
    flags = "--device", "cpu", "--overwrite", "--check", "--context", 64, "--html", tmp_path / "page.html"
    result = run("convert", trained, folder, "--to", "fp8-block", *flags)
    assert "FAILS" in (tmp_path / "page.html").read_text("utf-8")
    assert result.exit_code == 1
    assert "Nothing was written" in result.stderr
    assert "a smoke check" in result.stdout
    assert "Wrote" not in result.stdout
    assert tiny.files_of(folder) == before


def test_a_check_that_cannot_run_is_refused_before_the_work(llama, tmp_path):
    started = []
    with pytest.raises(quantkit.CheckpointError, match=r"without --check.*no tokenizer"):
        quantkit.convert(llama, tmp_path / "out", "ct-fp8", check=True, progress=lambda *_: started.append(True))
    assert not started
    with pytest.raises(quantkit.UsageError, match="--check"):
        quantkit.convert(llama, tmp_path / "out", "int8", max_increase=1)


@pytest.mark.slow
def test_progress_ends_at_its_total(trained):
    calls = []
    quantkit.perplexity(trained, context=64, max_memory="8MB", progress=lambda *call: calls.append(call))
    assert calls == [(done + 1, len(calls)) for done in range(len(calls))] != []


def test_json_lines_are_scored_with_a_warning(trained, tmp_path):
    (text := tmp_path / "text.jsonl").write_text('{"text": "The following statement"}\n' * 4)
    assert any("keys and quotes" in each for each in quantkit.perplexity(trained, text=text, context=32).warnings)


def test_several_models_are_compared_with_one_pass_of_the_baseline(trained, text, convert, monkeypatch):
    models = [convert(trained, to)[1].path for to in ("ct-fp8", "gguf:q3_k_m")]
    arguments = {"baseline": trained, "text": text, "context": 96, "device": "cpu"}
    alone = [quantkit.perplexity(each, **arguments) for each in models]
    hidden_states, tokens = Runner.hidden_states, Counter()

    def counting(runner, batches, *others):
        tokens[runner.name] += sum(batch.numel() for batch in batches)
        return hidden_states(runner, batches, *others)

    monkeypatch.setattr(Runner, "hidden_states", counting)
    for max_memory in (None, "100MB"):
        together = quantkit.perplexity(models, max_memory=max_memory, **arguments).models
        assert [each.name for each in together] == models
        assert [each.kl for each in together] == pytest.approx([each.kl for each in alone], rel=1e-3)
    assert tokens[str(trained)] == tokens[models[0]]
    limit = (alone[0].kl + alone[1].kl) / 2
    result = run("perplexity", *models, "--baseline", trained, "--text", text, "--context", 96, "--max-kl", limit)
    assert result.exit_code == 1
    assert [
        f"{each.kl_p99:.5f}" in line for each, line in zip(alone, result.stdout.splitlines()[1:], strict=False)
    ] == [True] * 2
    assert f"KL divergence of {models[1]}" in result.stderr and models[0] not in result.stderr


def test_the_99th_percentile_of_kl(trained, text, convert):
    folder, _ = convert(trained, "int8:w8a16")
    windows = cut(language.tokenizer().encode(TEXT), 96)
    found, expected = (
        language.log_probabilities(oracles.load(each, dtype=torch.float32), windows)[0]
        for each in (convert(folder, "fp32")[0], trained)
    )
    kl = (expected.exp() * (expected - found)).sum(1)
    report = quantkit.perplexity(folder, baseline=trained, text=text, context=96, device="cpu")
    assert report.kl_p99 == pytest.approx(kl.quantile(0.99).item(), rel=0.02)
