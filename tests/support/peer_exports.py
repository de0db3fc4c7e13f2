"""Quantizes a model with other tools. It runs in the peer's Python, and shares no code with quantkit.

    python peer_exports.py SOURCE FOLDER

Each export gets a subfolder, with the values that its own tool decodes beside it in NAME.pt.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import types
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

IGNORE = ["lm_head", "model.embed_tokens"]


def by_llm_compressor(source, root):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import model_free_ptq, oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    for scheme in ("MXFP8", "MXFP4", "MXFP4A16", "NVFP4A16", "W4A16", "W4A16_ASYM"):
        model_free_ptq(source, root / scheme, scheme=scheme, ignore=IGNORE, device="cpu")
    mixed = {
        "mlp": preset_name_to_scheme("NVFP4A16", ["re:.*mlp.*"]),
        "rest": preset_name_to_scheme("FP8_DYNAMIC", ["re:.*attn.*proj"]),
    }
    recipes = {"NVFP4": {"targets": "Linear", "scheme": "NVFP4"}, "MIXED": {"config_groups": mixed}}
    recipes |= {name: {"targets": "Linear", "scheme": name} for name in ("W8A16", "W4A8", "W4AFP8", "W3A16")}
    for pair in ("W4A16+W8A16", "FP8_DYNAMIC+W8A16", "NVFP4+FP8", "NVFP4A16+W4A16"):
        schemes = zip(pair.split("+"), (["re:.*mlp.*"], ["re:.*attn.*proj"]), strict=True)
        recipes[pair] = {"config_groups": {name: preset_name_to_scheme(name, targets) for name, targets in schemes}}
    for bits, inputs in ((8, None), (5, None), (4, {"type": "float", "strategy": "token", "dynamic": True})):
        weights = {"num_bits": bits, "symmetric": False, "strategy": "group", "group_size": 64}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        recipes[f"ASYM{bits}"] = {"config_groups": {"all": group}}
    windows = torch.randint(3, 250, (4, 64), generator=torch.Generator().manual_seed(0))
    batches = torch.utils.data.DataLoader([{"input_ids": window} for window in windows])
    for name, recipe in recipes.items():
        model = hf.AutoModelForCausalLM.from_pretrained(source)
        oneshot(model=model, recipe=QuantizationModifier(**recipe, ignore=IGNORE), dataset=batches)
        model.save_pretrained(root / name)
        hf.AutoTokenizer.from_pretrained(source).save_pretrained(root / name)


def without_package_code(name):
    """A module alone: these packages' own imports need a transformers of their time."""
    parts = name.split(".")
    folder = Path(importlib.util.find_spec(parts[0]).origin).parent if parts[0] not in sys.modules else None
    for depth in range(1, len(parts)) if folder else ():
        package = sys.modules[".".join(parts[:depth])] = types.ModuleType(parts[depth - 1])
        package.__path__ = [str(folder.joinpath(*parts[1:depth]))]
    return importlib.import_module(name)


def grid_of(weight, group_of, bits, symmetric):
    """Plain rounding's scales and zeros, [groups, out], and the weight on that grid."""
    top = 2**bits - 1
    members = [weight.float()[:, group_of == group] for group in range(int(group_of.max()) + 1)]
    low, high = (torch.stack([reduce(each, 1) for each in members]) for reduce in (torch.amin, torch.amax))
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(1, top)
    step, zero = scales[group_of].T, zeros[group_of].T
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = ((weight / step + zero).round().clamp(0, top) - zero) * step
    return linear, scales, zeros


def pack_awq(weight, config):
    gemm = without_package_code("awq.modules.linear.gemm")
    size = config["group_size"]
    linear, scales, zeros = grid_of(weight, torch.arange(weight.shape[1]) // size, 4, False)
    packed = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scales, zeros=zeros)
    return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, size).T


def pack_gptq(weight, config):
    layers = without_package_code("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    rows, columns = weight.shape
    group_of = torch.arange(columns) // (config["group_size"] if config["group_size"] > 0 else columns)
    if config["desc_act"]:
        group_of = group_of[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    linear, scales, zeros = grid_of(weight, group_of, config["bits"], config["sym"])
    packed = layers.QuantLinear(config["bits"], config["group_size"], columns, rows, False)
    packed.pack(linear, scales.T, zeros.T, group_of.int())
    packed.half()
    return packed.state_dict(), packed(torch.eye(columns, dtype=torch.float16)).T


def pack_modelopt(weight, config):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    whole = torch.tensor(0.5 / (6 * 448))  # one for all, as its exporter gives the modules that engines fuse
    packed, scales, _ = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=whole)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    values = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    return tensors | {"input_scale": torch.tensor(8 / (6 * 448))}, values


def by_module(source, folder, pack, quantization, dtype):
    shutil.copytree(source, folder)
    tensors, expected = {key: each.to(dtype) for key, each in load_file(folder / "model.safetensors").items()}, {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, expected[name] = pack(tensors.pop(name), quantization)
        tensors |= {name.removesuffix("weight") + key: part.contiguous().clone() for key, part in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": str(dtype).removeprefix("torch.")}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    torch.save(expected, folder.with_name(f"{folder.name}.pt"))


if __name__ == "__main__":
    source, root = map(Path, sys.argv[1:])
    torch.set_grad_enabled(False)
    by_llm_compressor(source, root)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    by_module(source, root / "awq", pack_awq, awq, torch.float16)
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    for name, settings in {
        "gptq": {},
        "gptq-asym": {"sym": False, "group_size": 32},
        "gptq-channel": {"group_size": -1},
        "gptq-ragged": {"group_size": 192, "sym": False},
        "gptq-act-order": {"desc_act": True},
        "gptq-8": {"bits": 8, "sym": False},
        "gptq-2": {"bits": 2, "sym": False},
    }.items():
        by_module(source, root / name, pack_gptq, gptq | settings, torch.float16)
    modelopt = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    by_module(source, root / "modelopt", pack_modelopt, modelopt, torch.bfloat16)
