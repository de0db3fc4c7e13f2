"""The checkpoints that are only read: ModelOpt's NVFP4, and gpt-oss."""

import json
import shutil

import pytest
import torch
import transformers as hf
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantkit
from quantkit.testing import ReadConformance, model
from tests.support import language, oracles, packed, tiny

pytest.importorskip("quantkit_microscaling")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nibbles(quotients):
    codes = (quotients.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (quotients < 0)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)


class TestModelOpt(ReadConformance):
    format, max_error = "modelopt-nvfp4", 0.1

    def export(self, source, folder):
        tensors, tensor_scale = tiny.load(source), torch.tensor(0.5 / 2688)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            groups = tensors[name].float().unflatten(1, (-1, 16))
            scales = (groups.abs().amax(2) / 6 / tensor_scale).to(tiny.FP8)
            tensors[name] = nibbles(groups / (scales.float() * tensor_scale)[..., None]).flatten(1)
            tensors |= {f"{name}_scale": scales, f"{name}_scale_2": tensor_scale.clone()}
            tensors[name.replace("weight", "input_scale")] = torch.tensor(8 / 2688)
        model.save(shutil.copytree(source, folder), tensors)
        settings = {
            "quant_algo": "NVFP4",
            "kv_cache_quant_algo": None,
            "group_size": 16,
            "exclude_modules": ["lm_head"],
        }
        (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": settings}))


class TestGptOss(ReadConformance):
    format, max_error = "gpt-oss-mxfp4", 0.13

    def make_model(self, folder):
        language.with_tokenizer(oracles.generate("gpt-oss", folder, lively=True))

    def export(self, source, folder):
        tensors, expected = tiny.load(source), {}
        for name in [name for name in tensors if name.endswith("_proj")]:
            groups = tensors.pop(name).float().mT.unflatten(2, (-1, 32))
            exponents = (groups.abs().amax(3) / 6).log2().ceil()
            blocks, scales = nibbles(groups / exponents.exp2()[..., None]), (exponents + 127).to(torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            expected[name] = convert_moe_packed_tensors(blocks.contiguous(), scales.contiguous())
        config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
        model.save(shutil.copytree(source, folder), tensors, tiny.config_of(source) | {"quantization_config": config})
        return expected

    def test_folded_it_is_the_model_that_transformers_dequantizes(self, sample, convert):
        theirs = hf.AutoModelForCausalLM.from_pretrained(
            sample.folder, dtype=torch.bfloat16, quantization_config=hf.Mxfp4Config(dequantize=True)
        )
        tiny.assert_same(oracles.load(convert(sample.folder, "bf16")[0]).state_dict(), theirs.state_dict())

    def test_to_mxfp4_its_bytes_are_copied(self, sample, convert):
        tiny.assert_same(tiny.load(convert(sample.folder, "mxfp4")[0]), tiny.load(sample.folder))

    def test_transformers_dequantizes_what_we_write(self, tmp_path, convert):
        self.make_model(source := tmp_path / "source")
        folder, report = convert(source, "mxfp4")
        assert (tiny.quantization_of(folder)["quant_method"], report.warnings) == ("mxfp4", [])
        theirs = hf.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, quantization_config=hf.Mxfp4Config(dequantize=True)
        ).state_dict()
        tiny.assert_same(packed.ours(folder, "bf16"), theirs)
        for name, original in tiny.load(source).items():
            is_stack = name.endswith("_proj")
            assert model.relative_error(theirs[name], original) < 0.13 if is_stack else theirs[name].equal(original)
        with pytest.raises(quantkit.CheckpointError, match=r"Skip none of the experts|Skip less"):
            convert(source, "mxfp4", skip=["layers.0.mlp.experts"])


def test_modelopts_own_tensors_decode_to_its_own_values(exports):
    found = packed.ours(exports / "modelopt")
    for name, expected in torch.load(exports / "modelopt.pt").items():
        assert found[name].equal(expected), name


def test_modelopt_goes_to_nvfp4_with_its_codes_and_activation_scales(exports, convert, tmp_path):
    source = exports / "modelopt"
    folder, report = convert(source, "nvfp4")
    assert (report.warnings, report.dropped) == ([], [])
    before, after = tiny.load(source), tiny.load(folder)
    assert after[f"{tiny.DOWN}.weight_packed"].equal(before[f"{tiny.DOWN}.weight"])
    assert after[f"{tiny.DOWN}.input_global_scale"].item() == pytest.approx(2688 / 8)
    assert report.relative_error < 2e-7
    packed.assert_loads_exactly(folder, tmp_path / "plain", runs_alike=False)
    scores = quantkit.perplexity(folder, baseline=source, context=64, windows=2, device="cpu")
    assert scores.kl < 0.2 * quantkit.perplexity(folder, baseline=tmp_path / "plain", context=64, windows=2).kl


def test_activation_scales_go_by_their_stored_names(exports, convert):
    source = exports / "modelopt"
    folder, _ = convert(source, "nvfp4")
    assert max(each.relative_error for each in quantkit.diff(source, folder).tensors) < 2e-7  # not the reciprocals
    _, report = convert(folder, "bf16")
    assert {each.name.rpartition(".")[2] for each in report.dropped} == {"input_global_scale"}


def test_modelopts_smoothed_variant_is_refused(exports, convert, tmp_path):
    smoothed = {f"{tiny.DOWN}.pre_quant_scale": torch.ones(512)}
    with pytest.raises(quantkit.CheckpointError, match="pre_quant_scale"):
        convert(packed.edited(exports / "modelopt", tmp_path / "in", smoothed), "bf16")
