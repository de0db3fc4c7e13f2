"""For the plugins' tests: a folder's values by quantkit and by the compressed-tensors library, and edits of it."""

import shutil
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_name

import quantkit
from quantkit.testing import model
from tests.support import oracles, tiny


def ours(folder, to="fp32"):
    with tempfile.TemporaryDirectory() as scratch:
        quantkit.convert(folder, Path(scratch, "out"), to)
        return {name: tensor.clone() for name, tensor in tiny.load(Path(scratch, "out")).items()}


def theirs(folder):
    """The quantized weights, in the dtype that the library gives them."""
    config, tensors, found = QuantizationConfig.model_validate(tiny.quantization_of(folder)), tiny.load(folder), {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        groups = config.config_groups.values()
        [scheme] = [g for g in groups if any(target == "Linear" or match_name(module, target) for target in g.targets)]
        parts = {
            name.removeprefix(f"{module}."): part for name, part in tensors.items() if name.startswith(f"{module}.")
        }
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        found[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
    return found


def assert_decoded_alike(folder):
    found, expected = ours(folder), theirs(folder)
    assert len(expected) >= 7
    for name, values in expected.items():
        assert found[name].to(values.dtype).equal(values), name


def assert_loads_exactly(folder, scratch, runs_alike):
    """transformers gets the weights that quantkit decodes. Unless it rounds activations, it `runs_alike` by default."""
    quantkit.convert(folder, scratch, "bf16")
    plain = oracles.load(scratch)
    found, wanted = oracles.load(folder).state_dict(), plain.state_dict()
    stacks = [name for name in wanted if name not in found]  # Llama 4's experts, which it builds one by one
    found |= {name: _stacked(found, name, len(wanted[name])) for name in stacks}
    tiny.assert_same({name: found[name] for name in wanted}, wanted)
    error = model.relative_error(oracles.logits(oracles.load(folder, dequantize=False)), oracles.logits(plain))
    assert error <= (0.005 if stacks else 0) if runs_alike else 0 < error < 0.5  # a stack's sums run in another order


def _stacked(tensors, name, count):
    layer, _, kind = name.rpartition(".")
    leaves = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    experts = [torch.cat([tensors[f"{layer}.{index}.{leaf}.weight"] for leaf in leaves]) for index in range(count)]
    return torch.stack(experts).mT.contiguous()


def error_of(folder, source):
    found, original = ours(folder), tiny.load(source)
    return tiny.error_between(found, original, [name for name in original if name.endswith("_proj.weight")])


def edited(folder, copy, tensors=None, **quantization):
    """A copy with these tensors and these keys of its quantization config replaced. None removes one."""
    shutil.copytree(folder, copy)
    settings = {key: value for key, value in (tiny.quantization_of(folder) | quantization).items() if value is not None}
    stored = {name: tensor for name, tensor in (tiny.load(folder) | (tensors or {})).items() if tensor is not None}
    model.save(copy, stored, tiny.config_of(folder) | {"quantization_config": settings})
    return copy


def errors_by_engine(folder):
    engines = "vllm", "sglang", "transformers"
    found = {engine: quantkit.validate(folder, engine=engine).findings for engine in engines}
    codes = {engine: {each.code for each in findings if each.severity == "error"} for engine, findings in found.items()}
    return {engine: each for engine, each in codes.items() if each}
