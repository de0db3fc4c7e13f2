"""Tiny generated checkpoints, and readers for them that share no code with quantkit."""

import json

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
QUANTIZED = ["fp8-block", "fp8-block:ue8m0", "ct-fp8:channel", "ct-fp8:block", "ct-fp8:tensor", "int8"]
FORMATS = ["bf16", "fp16", "fp32", *QUANTIZED]
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "tie_word_embeddings": False,
    "eos_token_id": 2,
    "torch_dtype": "bfloat16",
}
PROJECTIONS = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}
DOWN = "model.layers.0.mlp.down_proj"


def randn(*shape, seed=0):
    """Sized differently every few rows and columns, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator) * 0.02
    for axis in range(-min(len(shape), 2), 0):
        sizes = (0.3 + torch.rand(shape[axis] // 32 + 1, generator=generator)).repeat_interleave(32)[: shape[axis]]
        values *= sizes if axis == -1 else sizes[:, None]
    return values.bfloat16()


def llama():
    shapes = {"model.embed_tokens": (320, 256), "lm_head": (320, 256), "model.norm": (256,)}
    for layer in range(2):
        norms = {"input_layernorm": (256,), "post_attention_layernorm": (256,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in (PROJECTIONS | norms).items()}
    return {f"{name}.weight": randn(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def spread(scale, shape, block):
    """A grid of scales repeated to the weight's shape."""
    return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]


def to_blocks(weight, size=128, power_of_two=False):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -columns % size, 0, -rows % size))
    scale = padded.view(-1, size, padded.shape[1] // size, size).amax((1, 3)).clamp_min(1e-4) / 448
    scale = scale.log2().ceil().exp2() if power_of_two else scale
    return (weight.float() * (1 / spread(scale, weight.shape, (size, size)))).to(FP8), scale


def block_fp8(tensors, scale_name="weight_scale_inv", **settings):
    result = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith(("_proj.weight", "_mqa.weight")) and "eh_proj" not in name:
            result[name], result[name.removesuffix("weight") + scale_name] = to_blocks(weight, **settings)
    return result


def tensor_fp8(tensors, scale_name="weight_scale", shape=()):
    result = dict(tensors)
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            scale = weight.float().abs().max() / 448
            result[name] = (weight.float() / scale).to(FP8)
            result[name.removesuffix("weight") + scale_name] = scale.reshape(shape)
    return result


def save(folder, tensors, config=CONFIG, **settings):
    """Two shards, filled in turn so that weights are parted from their scales, and an index."""
    folder.mkdir(parents=True)
    weight_map = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(weight_map.values()):
        save_file({name: tensors[name].contiguous() for name in tensors if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def load(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def quantization_of(folder):
    return config_of(folder).get("quantization_config", {})


def skip_list(folder):
    config = quantization_of(folder)
    return config.get("ignore") or config["modules_to_not_convert"]


def dequantized(folder):
    """Every weight as float32: code times scale, with the block size from the config."""
    tensors, config = load(folder), quantization_of(folder)
    groups = config.get("config_groups", {}).values()
    block = config.get("weight_block_size") or next((each["weights"].get("block_structure") for each in groups), None)
    for name in [name for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv"))]:
        weight, scale = name.rpartition(".")[0] + ".weight", tensors.pop(name).float()
        tensors[weight] = tensors[weight].float() * (spread(scale, tensors[weight].shape, block) if block else scale)
    return {name: tensor.float() for name, tensor in tensors.items()}


def quantized_modules(folder):
    return {name.removesuffix(".weight") for name, tensor in load(folder).items() if tensor.dtype in (FP8, torch.int8)}


def error_between(ours, theirs, names):
    error = sum((ours[name].double() - theirs[name].double()).square().sum() for name in names)
    return (error / sum(theirs[name].double().square().sum() for name in names)).sqrt().item()


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(tensor.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8)), name


def files_of(folder, pattern="*"):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob(pattern) if file.is_file()}
