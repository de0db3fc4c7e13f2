"""Every built-in format passes the suite that plugins use, and the suite catches encodings that break the protocol."""

import shutil
from dataclasses import dataclass

import pytest

import quantkit
from quantkit.testing import Conformance, ReadConformance, check_encoding, model
from tests.support import tiny
from tests.support.sign_plugin import Signs

WRITTEN = {"bf16": 0, "fp16": 1e-6, "fp32": 0, "int8": 0.012, "gguf:f16": 1e-6, "gguf:q8_0": 0.007, "gguf:q4_k_m": 0.09}
WRITTEN |= {"int8:w8a16": 0.012}
WRITTEN |= {name: 0.03 for name in tiny.QUANTIZED if "fp8" in name}
for name, error in WRITTEN.items():
    suite = type(name, (Conformance,), {"format": name, "max_error": error})
    globals()[f"Test_{name.replace(':', '_')}"] = suite if name == "int8" else pytest.mark.slow(suite)
del suite


class TestFp8Tensor(ReadConformance):
    format, max_error = "fp8-tensor", 0.03
    config = (("quant_method", "fp8"), ("activation_scheme", "dynamic"))

    def tensors(self, source):
        return tiny.tensor_fp8(tiny.load(source))

    def export(self, source, folder):
        shutil.copytree(source, folder)
        model.save(folder, self.tensors(source), tiny.config_of(source) | {"quantization_config": dict(self.config)})
        return {name: value for name, value in tiny.dequantized(folder).items() if name.endswith(".weight")}


class TestModelOptFp8(TestFp8Tensor):
    format = "modelopt-fp8"
    config = (("quant_method", "modelopt"), ("quant_algo", "FP8"))

    def tensors(self, source):
        tensors = super().tensors(source)
        scales = [name for name in tensors if name.endswith("weight_scale")]
        return tensors | {name.replace("weight", "input"): tensors[name].new_tensor(0.05) for name in scales}


class TestFbgemmFp8(TestFp8Tensor):
    format = "fbgemm-fp8"
    config = (("quant_method", "fbgemm_fp8"),)

    def tensors(self, source):
        tensors = super().tensors(source)
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name] = tensors[name].reshape(1, 1).repeat(len(tensors[name.removesuffix("_scale")]), 1)
        return tensors

    def test_perplexity_matches_the_decoded_weights(self, sample):
        """The runner does not bound the activations' scales as fbgemm does, so it scores only the weights."""
        report = quantkit.perplexity(sample.folder, baseline=sample.decoded, weights_only=True, device="cpu", windows=2)
        assert report.perplexity == pytest.approx(report.baseline_perplexity, rel=1e-4)
        with pytest.raises(quantkit.CheckpointError, match="--weights-only"):
            quantkit.perplexity(sample.folder)


def test_no_built_in_format_is_left_out():
    tested = {name.partition(":")[0] for name in WRITTEN}
    tested |= {each.format for each in (TestFp8Tensor, TestModelOptFp8, TestFbgemmFp8)}
    assert {each.name for each in quantkit.formats() if each.package == "quantkit"} == tested


class Mutable(Signs):
    __eq__, __hash__ = object.__eq__, object.__hash__


@dataclass(frozen=True)
class Unfinished(Signs):
    def encode(self, rows, out, statistics):
        out.parts["signs"].copy_(rows < 0)


@dataclass(frozen=True)
class Destructive(Signs):
    def encode(self, rows, out, statistics):
        super().encode(rows.abs_(), out, statistics)


@dataclass(frozen=True)
class ScaledByBand(Signs):
    def encode(self, rows, out, statistics):
        super().encode(rows / rows.abs().max(), out, statistics)


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        (Mutable, "frozen dataclass"),
        (Unfinished, "unwritten"),
        (Destructive, "its input"),
        (ScaledByBand, "into bands"),
    ],
)
def test_check_encoding_catches_a_broken_encoding(kind, fault):
    check_encoding(Signs())
    with pytest.raises(AssertionError, match=fault):
        check_encoding(kind())
