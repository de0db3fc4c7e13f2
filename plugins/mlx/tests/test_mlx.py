"""MLX checkpoints in both directions, judged by mlx and mlx-lm."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch

import quantkit
from quantkit.testing import Conformance, check_encoding, model
from quantkit.testing.model import write_llama
from tests.support import language, tiny, vision_models
from tests.support.adapters import IDS, load, logits
from tests.support.gguf_models import generate

pytest.importorskip("quantkit_mlx", reason="needs the plugin: pip install -e plugins/mlx")
from quantkit_mlx.config import config_for_mlx
from quantkit_mlx.encodings import BITS, Affine
from quantkit_mlx.families import FAMILIES, text_settings

pytestmark = pytest.mark.slow
MODELS = [
    *("llama", "llama-llama3", "llama-linear", "mistral", "mixtral", "granite", "granitemoe", "olmo2", "olmoe"),
    *("qwen2", "qwen3-yarn", "qwen2moe", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "gemma", "gemma2", "gemma3"),
    *("phi3", "smollm3", "seed_oss", "glm4", "glm4moe", "lfm2", "mistral3"),
]
CHANGES = {
    "qwen3next": {"layer_types": ["linear_attention", "linear_attention", "full_attention"]},
    "gemma2": {"sliding_window": 64},
    "gemma3": {"final_logit_softcapping": None},
}


@pytest.fixture(scope="module")
def mlx_lm():
    return pytest.importorskip("mlx_lm", reason="needs mlx-lm: pip install 'mlx[cpu]' mlx-lm")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return cache(lambda name: generate(name, tmp_path_factory.mktemp("source") / name, **CHANGES.get(name, {})))


def mlx_logits(folder):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    loaded = load_model(folder)[0]
    loaded.set_dtype(mx.float32)
    return torch.from_numpy(np.array(loaded(mx.array(IDS.numpy()))))


def distance(found, expected):
    return model.relative_error(found, expected)


class TestQ4(Conformance):
    format, max_error = "mlx:q4", 0.1


class TestQ3(Conformance):
    format, max_error, options = "mlx:q3", 0.2, {"group": 32}


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("group", "dtype"), [(32, "F32"), (64, "BF16"), (128, "F16")])
def test_every_encoding_follows_the_protocol(bits, group, dtype):
    check_encoding(Affine(bits, group, dtype), (37, 384))


@pytest.mark.parametrize("bits", BITS)
def test_mlx_decodes_what_we_do_and_its_own_rounding_loses_more(mlx_lm, llama, convert, bits):
    import mlx.core as mx

    folder, report = convert(llama, f"mlx:q{bits}", calibrate="none")
    stored = mx.load(str(folder / "model.safetensors"))
    numbers = (stored[f"{tiny.DOWN}.{key}"].astype(mx.float32) for key in ("scales", "biases"))
    decoded = torch.from_numpy(np.array(mx.dequantize(stored[f"{tiny.DOWN}.weight"], *numbers, bits=bits)))
    torch.testing.assert_close(tiny.load(convert(folder, "fp32")[0])[name := f"{tiny.DOWN}.weight"], decoded)
    original = tiny.load(llama)[name].float()
    codes, *numbers = mx.quantize(mx.array(original.numpy()).astype(mx.bfloat16), bits=bits)
    theirs = np.array(mx.dequantize(codes, *(each.astype(mx.float32) for each in numbers), bits=bits))
    assert report.tensor_errors[name] < distance(torch.from_numpy(theirs), original)


def test_a_column_that_its_norm_makes_loud_is_rounded_more_closely(tmp_path, convert):
    tensors = tiny.llama()
    tensors["model.layers.0.post_attention_layernorm.weight"][::64] = 100
    source, name = tiny.save(tmp_path / "source", tensors), "model.layers.0.mlp.up_proj.weight"
    errors = (tiny.load(convert(convert(source, "mlx:q4")[0], "fp32")[0])[name] - tensors[name]).square().mean(0)
    assert errors[::64].mean() < 0.2 * errors.mean()


def test_the_gpu_kernel_chooses_as_the_cpu_does():
    pytest.importorskip("triton", reason="Triton is not installed")
    from quantkit_mlx import cpu_kernels, triton_kernel

    kind, device = Affine(4, 64, "F32"), "cuda" if torch.cuda.is_available() else "cpu"
    rows, importance = (
        model.random_matrix((9, 192)).float(),
        torch.rand(192, generator=torch.Generator().manual_seed(0)),
    )
    rows[0] = 0
    found = torch.empty(2, 27, device=device)
    triton_kernel.choose(kind, rows.to(device), importance.to(device), *found)
    expected = np.stack(cpu_kernels.choose(kind, rows.numpy(), importance.numpy()))
    np.testing.assert_allclose(found.cpu(), expected, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_mlx_lm_computes_what_transformers_does(mlx_lm, sources, convert, name):
    folder, _ = convert(sources(name), "mlx:q8")
    decoded, _ = convert(folder, "fp32")
    assert distance(mlx_logits(folder), logits(load(decoded))) < 2e-3
    assert max(each.relative_error for each in quantkit.diff(sources(name), folder).tensors) < 0.03
    assert distance(logits(load(decoded)), logits(load(sources(name)))) < 0.3


@pytest.mark.parametrize(
    "name", [name for name in MODELS if not name.startswith(("llama-", "gemma3", "mistral3", "phi3"))]
)
def test_rope_scaling_and_the_other_tie_are_applied_or_refused(mlx_lm, sources, convert, tmp_path, name):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0}
    tie = not tiny.config_of(sources(name))["tie_word_embeddings"]
    for key, value in (("rope_parameters", rope), ("tie_word_embeddings", tie)):
        try:
            folder, _ = convert(generate(name, tmp_path / key, **CHANGES.get(name, {}), **{key: value}), "mlx:q8")
        except quantkit.CheckpointError as error:
            assert "mlx-lm" in str(error)
        else:
            assert distance(mlx_logits(folder), logits(load(convert(folder, "fp32")[0]))) < 2e-3, key


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen35", "qwen35moe"])
def test_a_vision_model_gives_its_language_model(mlx_lm, convert, tmp_path, monkeypatch, name):
    row = vision_models.ROWS[name]
    periodic = {"num_hidden_layers": 6} if name == "gemma3" else {}
    monkeypatch.setitem(vision_models.ROWS, name, row._replace(text=row.text | periodic))
    vision_models.generate(name, source := tmp_path / "source")
    folder, report = convert(source, "mlx:q8")
    assert any("only the language model" in each.reason for each in report.dropped)
    assert distance(found := mlx_logits(folder), logits(load(convert(folder, "fp32")[0]))) < 2e-3
    assert distance(found, logits(load(source))) < 0.3
    mlx_lm.convert(str(folder), str(saved := tmp_path / "saved"), dequantize=True)
    assert distance(mlx_logits(saved), logits(load(convert(saved, "fp32")[0]))) < 2e-3


@pytest.mark.parametrize(("name", "key"), [("qwen2", "rope_parameters"), ("qwen3next", "norm_topk_prob")])
def test_a_missing_key_gets_the_default_of_transformers(mlx_lm, sources, convert, tmp_path, name, key):
    source = shutil.copytree(sources(name), tmp_path / "source")
    (source / "config.json").write_text(json.dumps({k: v for k, v in tiny.config_of(source).items() if k != key}))
    folder, _ = convert(source, "mlx:q8")
    assert distance(mlx_logits(folder), logits(load(convert(folder, "fp32")[0]))) < 2e-3


def test_every_family_is_tested(sources):
    kinds = {text_settings(tiny.config_of(sources(name)))["model_type"] for name in MODELS}
    assert FAMILIES.keys() - kinds == set()


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next", "mixtral", "granitemoe", "lfm2", "mistral3"])
def test_what_mlx_lm_saves_is_read_right(mlx_lm, sources, convert, tmp_path, name, quantize):
    source = convert(sources(name), "mlx:q8")[0]  # mlx-lm does not load all that transformers 5 saves
    mlx_lm.convert(str(source), str(plain := tmp_path / "plain"), dequantize=True)
    mlx_lm.convert(str(plain), str(saved := tmp_path / "saved"), quantize=quantize, q_group_size=32, q_bits=6)
    assert quantkit.validate(saved).ok
    assert distance(logits(load(convert(saved, "fp32")[0])), mlx_logits(saved)) < 2e-3


def test_the_norms_that_mlx_lm_shifts_are_shifted_back(mlx_lm, sources, tmp_path):
    source = shutil.copytree(sources("qwen35"), tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config_for_mlx(tiny.config_of(source), False)))
    mlx_lm.convert(str(source), str(saved := tmp_path / "saved"))
    report = quantkit.diff(sources("qwen35"), saved)
    assert len(report.tensors) == len(tiny.load(source)) and max(each.relative_error for each in report.tensors) < 0.02


def test_without_the_plugin_an_unquantized_mlx_layout_is_refused(mlx_lm, sources, convert, tmp_path, request):
    folder, _ = convert(sources("qwen35"), "mlx:q8")
    mlx_lm.convert(str(folder), str(saved := tmp_path / "saved"), dequantize=True)
    request.getfixturevalue("without_plugins")
    for each in (folder, saved):
        with pytest.raises(quantkit.CheckpointError, match=r"pip install \./plugins/mlx"):
            convert(each, "bf16")


def test_size_pins_and_recipes_give_mixes_that_mlx_lm_runs(mlx_lm, sources, convert, tmp_path):
    (text := tmp_path / "text.txt").write_text(language.HELD_OUT_TEXT[:3000])
    source, options = sources("qwen3moe"), {"types": "embed_tokens=q8"}
    calibration = {"calibrate": text, "calibration_context": 64}
    size = convert(source, "mlx:q5", dry_run=True)[1].bytes_out
    folder, report = convert(source, "mlx", size=size, options=options, skip=["layers.0.*.o_proj"], **calibration)
    assert 0.95 * size < report.bytes_out <= size and len(set(report.types.values())) > 3
    assert (report.types["model.embed_tokens"], report.types["model.layers.0.self_attn.o_proj"]) == ("q8", "bf16")
    assert distance(mlx_logits(folder), logits(load(convert(folder, "fp32")[0]))) < 2e-3
    assert convert(source, "mlx", recipe=folder, calibrate="none")[1].types == report.types
    assert mlx_lm.generate(*mlx_lm.load(str(folder)), "Hello", max_tokens=4)


def test_a_type_for_what_is_not_quantized_is_refused(tmp_path, convert):
    write_llama(source := tmp_path / "tied", unusual=True)
    for pattern, advice in (("lm_head", " If the head is tied"), ("input_layernorm", "$")):
        with pytest.raises(quantkit.CheckpointError, match=rf"matches no module that this format quantizes\.{advice}"):
            convert(source, "mlx:q4", options={"types": f"{pattern}=q8"})
    assert convert(source, "mlx:q4", skip=["lm_head"], dry_run=True)[1].types["model.embed_tokens"] == "q4"


def test_validate_says_that_the_output_is_not_for_other_engines(llama, convert):
    folder, _ = convert(llama, "mlx:q4")
    assert quantkit.validate(folder).ok
    [error] = [each for each in quantkit.validate(folder, engine="vllm").findings if each.severity == "error"]
    assert error.message == "mlx:q4 is a format for mlx-lm, not for vLLM."


def test_other_models_and_modes_are_refused(mlx_lm, sources, convert, tmp_path):
    with pytest.raises(quantkit.CheckpointError, match=r"'gpt2', whose layout in MLX quantkit does not know"):
        convert(sources("gpt2"), "mlx:q4")
    with pytest.raises(quantkit.CheckpointError, match=r"attention_factor or truncate, which mlx-lm ignores"):
        convert(sources("llama-yarn"), "mlx:q4")
    with pytest.raises(quantkit.CheckpointError, match=r"clip_qkv: 0.3, which mlx-lm ignores"):
        convert(generate("olmoe", tmp_path / "clipped", clip_qkv=0.3), "mlx:q4")
    assert "long factors" in convert(sources("phi3-longrope"), "mlx:q4")[1].warnings[0]
    assert "after 64 tokens" in convert(sources("gemma2"), "mlx:q4")[1].warnings[0]
    mlx_lm.convert(str(sources("llama")), str(saved := tmp_path / "saved"), quantize=True, q_mode="mxfp4")
    with pytest.raises(quantkit.CheckpointError, match=r"is quantized as 'mxfp4'"):
        convert(saved, "bf16")


def test_mlx_lm_generates_with_smollm2(mlx_lm, smollm2, convert):
    loaded, tokenizer = mlx_lm.load(str(convert(smollm2, "mlx:q6")[0]))
    assert "Paris" in mlx_lm.generate(loaded, tokenizer, "The capital of France is", max_tokens=3)
