"""Whole conversions to the IQ, FP4 and ternary mixes, judged by llama.cpp and the gguf package."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import quantkit
from quantkit.formats.gguf.mixes import MIXES
from quantkit.kernels.iq import IQ_TYPES
from tests.support import language, llama_cpp, tiny
from tests.support.gguf_models import generate, tensors_of, types_of

pytestmark = pytest.mark.slow
WIDE = {"hidden_size": 256, "intermediate_size": 256}
UP = "blk.1.ffn_up.weight"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return generate("mistral", tmp_path_factory.mktemp("wide") / "wide", **WIDE)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(language.HELD_OUT_TEXT[:2000])
    return file


@pytest.fixture(scope="module")
def imatrix(wide, text, tmp_path_factory):
    quantkit.imatrix(wide, file := tmp_path_factory.mktemp("imatrix") / "imatrix.gguf", text=text, context=128)
    return file


def assert_llama_cpp_runs_the_decoded_weights(file, text):
    """The rest of the difference comes from its rounding of activations."""
    quantkit.convert(file, decoded := file.with_name("decoded.gguf"), "gguf:f32")
    found, expected = (llama_cpp.log_probabilities(each, text, 32, 1)[0] for each in (file, decoded))
    assert np.abs(found - expected).mean() < 0.1 < 0.5 < expected.std(1).mean()


@pytest.mark.parametrize("mix", [name for name, mix in MIXES.items() if mix.base in IQ_TYPES])
def test_a_mix_has_the_tensors_of_llama_quantize_and_runs(mix, wide, imatrix, text, tmp_path):
    quantkit.convert(wide, plain := tmp_path / "plain.gguf", "gguf:bf16")
    llama_cpp.run("llama-quantize", "--imatrix", imatrix, plain, theirs := tmp_path / "theirs.gguf", mix, 1)
    report = quantkit.convert(wide, ours := tmp_path / "ours.gguf", f"gguf:{mix}", imatrix=imatrix)
    assert (report.kernels, report.calibration, report.warnings) == ("numba", None, [])
    found, expected = ({name: (t.tensor_type, t.n_bytes) for name, t in tensors_of(f).items()} for f in (ours, theirs))
    assert found == expected
    assert quantkit.inspect(ours).format == quantkit.inspect(theirs).format == f"gguf:{mix}"
    assert_llama_cpp_runs_the_decoded_weights(ours, text)


@pytest.mark.parametrize(
    ("to", "options"), [("gguf:iq2_xs", {}), ("gguf:q2_k_s", {}), ("gguf:q8_0", {"types": "ffn_up=iq1_m"})]
)
def test_coarse_types_are_calibrated_by_default(wide, tmp_path, to, options):
    report = quantkit.convert(wide, tmp_path / "a.gguf", to, options=options, dry_run=True)
    assert any("--calibrate auto is the default" in note for note in report.notes)
    report = quantkit.convert(wide, tmp_path / "a.gguf", to, options=options, calibrate="none")
    assert report.calibration is None
    assert any("without calibration" in warning for warning in report.warnings)


def test_the_default_is_calibrate_auto_and_loses_less_than_plain_rounding(wide, text, tmp_path):
    files = [tmp_path / f"{name}.gguf" for name in ("default", "auto", "none")]
    for file, calibrate in zip(files, (None, "auto", "none"), strict=True):
        quantkit.convert(wide, file, "gguf:iq3_xs", calibrate=calibrate)
    assert files[0].read_bytes() == files[1].read_bytes()
    calibrated, plain = (quantkit.perplexity(each, baseline=wide, text=text, context=128).kl for each in files[1:])
    assert calibrated < 0.8 * plain
    assert quantkit.convert(files[0], tmp_path / "copy.gguf", "gguf:iq3_xs").calibration is None
    assert quantkit.convert(wide, tmp_path / "fine.gguf", "gguf:iq3_m").calibration is None


def test_a_default_calibration_that_cannot_run_names_the_way_out(wide, tmp_path):
    source = generate("mistral", tmp_path / "source", **WIDE)
    for file in source.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(quantkit.CheckpointError, match=r"no tokenizer"):
        quantkit.convert(source, tmp_path / "a.gguf", "gguf:iq2_m")
    unknown = generate("deepseek3", tmp_path / "kimi", **WIDE)
    config = json.loads((unknown / "config.json").read_text()) | {"model_type": "kimi_k2"}
    (unknown / "config.json").write_text(json.dumps(config))
    with pytest.raises(quantkit.CheckpointError, match=r"needs calibration, which runs the model.*kimi_k2.*--imatrix"):
        quantkit.convert(unknown, tmp_path / "a.gguf", "gguf:iq1_s")
    pytest.importorskip("ray", reason="needs Ray: pip install 'quantkit[ray]'")
    with pytest.raises(quantkit.UsageError, match=r"IQ\w+ needs calibration, which does not go with --ray.*--imatrix"):
        quantkit.convert(wide, tmp_path / "a.gguf", "gguf:iq2_m", ray="local")


def test_a_coarse_tensor_that_the_imatrix_lacks_is_refused(wide, text, tmp_path):
    shallow = generate("mistral", tmp_path / "shallow", num_hidden_layers=1, **WIDE)
    quantkit.imatrix(shallow, partial := tmp_path / "imatrix.gguf", text=text, context=128)
    with pytest.raises(quantkit.CheckpointError, match=r"no importances for blk\.1\..*too coarse"):
        quantkit.convert(wide, tmp_path / "a.gguf", "gguf:iq1_s", imatrix=partial)
    report = quantkit.convert(wide, tmp_path / "a.gguf", "gguf:iq1_s", imatrix=partial, options={"types": "blk.1=q4_k"})
    assert "no importances for blk.1." in report.warnings[0]


def test_size_reaches_under_two_bits(tmp_path, text):
    source = generate("mistral", tmp_path / "source", hidden_size=512, intermediate_size=1024)
    report = quantkit.convert(
        source, tmp_path / "a.gguf", "gguf", size="1.8bpw", calibrate=text, calibration_context=64
    )
    assert {"iq1_s", "iq1_m"} & set(report.types.values())
    assert_llama_cpp_runs_the_decoded_weights(tmp_path / "a.gguf", text)


@pytest.mark.parametrize("model", ["mistral", "mixtral"])
@pytest.mark.parametrize("fp4", ["nvfp4", "mxfp4"])
def test_fp4_safetensors_become_gguf_without_loss(model, fp4, tmp_path, convert, text):
    pytest.importorskip("quantkit_microscaling", reason="needs the microscaling plugin")
    source, _ = convert(generate(model, tmp_path / "source", **WIDE), fp4, skip=["o_proj"])
    report = quantkit.convert(source, file := tmp_path / "a.gguf", f"gguf:{fp4}")
    assert report.warnings == [] and quantkit.inspect(file).format == f"gguf:{fp4}"
    quantkit.convert(source, tmp_path / "exact.gguf", "gguf:f32")
    exact, stored = tensors_of(tmp_path / "exact.gguf"), tensors_of(file)
    names = [name for name, type in types_of(file).items() if type == fp4.upper()]
    assert len(names) == 12  # what the source left unquantized is Q8_0
    for name in names:
        values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        if fp4 == "nvfp4":
            values *= stored[name.replace("weight", "scale")].data.reshape(*values.shape[:-2], 1, 1)
        np.testing.assert_allclose(values, exact[name].data, rtol=3e-7)
    assert_llama_cpp_runs_the_decoded_weights(file, text)
    again = quantkit.convert(source, tmp_path / "b.gguf", "gguf:q4_0")
    assert any(f"in {fp4.upper()}, which this output rounds again" in each for each in again.warnings)


def test_nvfp4_from_bf16_loses_as_little_at_any_magnitude(wide, tmp_path):
    errors = []
    for factor in (1.0, 2.0**-10):
        source = generate("mistral", tmp_path / str(factor), **WIDE)
        save_file({name: each * factor for name, each in tiny.load(wide).items()}, source / "model.safetensors")
        report = quantkit.convert(source, file := tmp_path / f"{factor}.gguf", "gguf:nvfp4", max_memory="4MB")
        stored, expected = tensors_of(file), tiny.load(source)["model.layers.1.mlp.up_proj.weight"].float().numpy()
        values = gguf.dequantize(stored[UP].data, stored[UP].tensor_type) * stored[UP.replace("weight", "scale")].data
        errors.append(np.linalg.norm(values - expected) / np.linalg.norm(expected))
        assert quantkit.diff(source, file).relative_error == pytest.approx(report.relative_error, rel=1e-3)
    assert errors[0] == pytest.approx(errors[1]) and errors[0] < 0.085
    with pytest.raises(quantkit.CheckpointError, match=r"llama\.cpp does not apply to token_embd"):
        quantkit.convert(wide, tmp_path / "no.gguf", "gguf:q8_0", options={"types": "token_embd=nvfp4"})


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("falcon-h1", {"attention_out_multiplier": 4.0, "key_multiplier": 0.39}),
        ("gemma4-moe", {"head_dim": 64, "global_head_dim": 64, "moe_intermediate_size": 128}),
    ],
)
def test_nvfp4_allows_for_a_models_own_scales(model, settings, tmp_path, convert):
    pytest.importorskip("quantkit_microscaling", reason="needs the microscaling plugin")
    source = generate(model, tmp_path / "source", **settings)
    tensors = {name: each / 64 if "experts" in name else each for name, each in tiny.load(source).items()}
    save_file(tensors, source / "model.safetensors")
    for name, folder, limit in (("plain", source, 0.09), ("repacked", convert(source, "nvfp4")[0], 0.01)):
        quantkit.convert(folder, file := tmp_path / f"{name}.gguf", "gguf:nvfp4")
        errors = {each.name: each.relative_error for each in quantkit.diff(folder, file).tensors}
        assert max(error for name, error in errors.items() if "mamba.in_proj" not in name) < limit


@pytest.mark.parametrize("mix", ["tq1_0", "tq2_0"])
def test_ternary_weights_are_kept_exactly_and_others_are_refused(mix, wide, tmp_path, text):
    source, tensors = generate("mistral", tmp_path / "source", **WIDE), tiny.load(wide)
    for name in (name for name in tensors if name.endswith("proj.weight")):
        tensors[name] = (tensors[name] * 8).round().clamp(-1, 1) * torch.tensor(0.13).bfloat16()
    save_file(tensors, source / "model.safetensors")
    quantkit.convert(source, file := tmp_path / "a.gguf", f"gguf:{mix}")
    up = tensors_of(file)[UP]
    assert up.tensor_type.name == mix.upper()
    assert np.array_equal(
        gguf.dequantize(up.data, up.tensor_type), tensors["model.layers.1.mlp.up_proj.weight"].float()
    )
    assert_llama_cpp_runs_the_decoded_weights(file, text)
    with pytest.raises(quantkit.CheckpointError, match=rf"weight would change by \d+% in {mix}, which holds only tern"):
        quantkit.convert(wide, tmp_path / "no.gguf", f"gguf:{mix}")
    assert not (tmp_path / "no.gguf").exists()
