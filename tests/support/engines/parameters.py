"""Find out what a loaded model holds: which parameters were never written, and the values that its codes stand for."""

import re

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_HAS_DEFAULT = re.compile(r".*(\._?([qkv]|prob)_(scale|zero_point)|g_idx\w*|w(13|2)_weight_bias)")
"""Parameters that an engine fills in itself where a checkpoint lacks them."""


def poison(model):
    """Set every bit of the parameters that a checkpoint must fill. In any float type that is a NaN."""
    for name, parameter in model.named_parameters():
        if not _HAS_DEFAULT.fullmatch(name):
            ones = torch.full((parameter.numel() * parameter.element_size(),), 255, dtype=torch.uint8)
            parameter.data = ones.view(parameter.dtype).view(parameter.shape)


def snapshot(model):
    """Return the model's parameters, with the halves of `kv_b_proj` that SGLang computes with."""
    found = {name: parameter.data.clone() for name, parameter in model.named_parameters() if parameter.numel()}
    for name, module in model.named_modules():
        if getattr(getattr(module, "quant_method", None), "use_a16", False):  # these experts ignore input scales
            found = {key: value for key, value in found.items() if not re.match(rf"{name}\.\w+_input_global", key)}
        for half in ("w_kc", "w_vc"):
            if torch.is_tensor(weight := getattr(module, half, None)):
                found[f"{name}.{half}"] = weight.float() * (module.w_scale if weight.element_size() == 1 else 1)
    return found


def unfilled(parameters):
    return [name for name, each in parameters.items() if each.is_floating_point() and each.float().isnan().any()]


def decode(parameters, name, shape, shards, schemes):
    """Return the weight that an unquantized model calls `name`.

    `shards` has the rows of each matrix that is fused in it, and `schemes` has the `weights` of each config group.
    The size that the engine has given the codes shows which group it has matched.
    """

    def find(*suffixes):
        return next((parameters[name + each] for each in suffixes if name + each in parameters), None)

    def by_shard(scales):
        each = scales.float().reshape(*shape[:-2], -1)
        return each.repeat_interleave(torch.tensor(shards), -1).unsqueeze(-1)

    codes, scales, zeros = find("_packed", ""), find("_scale_inv", "_scale"), find("_zero_point")
    if scales is None:
        return codes.float()
    bits = 8 * codes.nbytes / torch.Size(shape).numel()
    scheme = min(schemes, key=lambda each: abs(each.get("num_bits", 8) - bits))
    if codes.dtype == torch.int32 and codes.shape[-2] != shape[-2]:  # Marlin's experts are transposed
        codes, scales, zeros = (each if each is None else each.mT for each in (codes, scales, zeros))
    values = _unpack(codes, scheme)
    if zeros is not None:
        values = values - _stretch(_unpack(zeros.mT, scheme).mT, values.shape)
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        scales = 2.0 ** (scales.view(torch.uint8).float() - 127)
    if scales.ndim < len(shape):
        values = values * by_shard(scales)
    else:
        values = values * _stretch(scales.float(), values.shape, scheme.get("block_structure"))
    if values.ndim == 3:  # engines pad experts to their kernels' tiles
        padded = values.chunk(len(shards), 1)
        values = torch.cat([each[:, :rows, : shape[-1]] for each, rows in zip(padded, shards, strict=True)], 1)
    overall = find("_global_scale")
    return values if overall is None else values / by_shard(overall)


def _unpack(codes, scheme):
    if codes.dtype == torch.int32:
        bits = scheme["num_bits"]
        fields = codes.unsqueeze(-1) >> torch.arange(0, 32, bits) & (2**bits - 1)
        return fields.flatten(-2).float() - 2 ** (bits - 1)
    if codes.dtype == torch.uint8:
        nibbles = (codes.unsqueeze(-1) >> torch.tensor([0, 4]) & 15).flatten(-2)
        return torch.where(nibbles < 8, 1, -1) * _E2M1[nibbles & 7]
    return codes.float()


def _stretch(grid, shape, block=None):
    """Repeat each scale over its block, or else over its share of a row."""
    rows, columns = block or (1, shape[-1] // grid.shape[-1])
    return grid.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def worst_row(found, expected):
    """Return the largest relative error of a row, which shows one misplaced scale where a whole matrix's would not."""
    if found.shape != expected.shape:
        return float("inf")
    expected = expected.float()
    errors = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-12)
    return errors.nan_to_num(float("inf")).max().item()
