"""Read a folder that MLX saved, as the language model that transformers would hold."""

import re
from collections.abc import Iterator
from dataclasses import replace
from statistics import mode
from typing import Literal

from pydantic import BaseModel, ValidationError

from quantkit import api
from quantkit_mlx.encodings import BIASES, BITS, CODES, SCALES, Affine, PlusOne
from quantkit_mlx.families import (
    CONVOLUTION,
    PROJECTIONS,
    SHIFTED_NORM,
    WRAPPED,
    WRAPPERS,
    Family,
    family_of,
    text_settings,
)

_STACK = re.compile(rf"(.+)\.switch_mlp\.({'|'.join(PROJECTIONS)})\.weight")
_AGAIN = "Fetch or export the model again."


class Settings(BaseModel):
    """The config's `quantization`, or its entry for one module. The tensors' shapes give the bits."""

    group_size: Literal[32, 64, 128]
    mode: Literal["affine"] = "affine"


def read(source: api.Source) -> api.Checkpoint:
    family, folder = family_of(source.config), api.Folder(source)
    quantization = source.config.get("quantization") or api.quantization_config(source)
    bits = [_take(folder, module, quantization) for module in folder.modules(f".{SCALES}", f".{BIASES}")]
    checkpoint = folder.checkpoint(f"mlx:q{mode(bits)}" if bits else "mlx")
    stored, dropped = list(checkpoint.weights.values()), list(checkpoint.dropped)
    config = checkpoint.config
    if config["model_type"] in WRAPPERS:
        reason = "only the language model of an MLX checkpoint is read"
        dropped += [api.Omission(each.name, reason) for each in stored if not each.name.startswith(WRAPPED)]
        stored = [
            each._replace(name=each.name.removeprefix(WRAPPED)) for each in stored if each.name.startswith(WRAPPED)
        ]
        outer = {key: config[key] for key in ("dtype", "torch_dtype", "eos_token_id") if key in config}
        tie = {"tie_word_embeddings": all(each.name != "lm_head.weight" for each in stored)}
        config = outer | text_settings(config) | tie | {"architectures": [family.causal_class]}
    # As in mlx-lm, the convolutions show whether the norms have been shifted.
    is_shifted = family.shifts_norms and any(_is_mlx_convolution(each) for each in stored)
    weights = {new.name: new for old in stored for new in _as_in_transformers(old, family, is_shifted)}
    return replace(checkpoint, config=config, weights=weights, dropped=dropped)


def _take(folder: api.Folder, module: str, quantization: object) -> int:
    """Add the module's matrix, or stack of matrices, to the folder's weights. Return its bits."""
    own = quantization.get(module) if isinstance(quantization, dict) else None
    try:
        group = Settings.model_validate(own if isinstance(own, dict) else quantization).group_size
    except ValidationError as error:
        fault = f"is quantized as {error.errors()[0]['input']!r:.80}, and only affine groups of 32, 64 or 128 are read"
        raise api.refuse("unknown-format", module, fault, "Start from the unquantized model.") from None
    rank = 3 if _STACK.fullmatch(f"{module}.weight") else 2
    scales, codes = folder.peek(f"{module}.{SCALES}", api.FLOATS, rank), folder.peek(f"{module}.{CODES}", ["U32"], rank)
    *outer, columns = *scales.shape[:-1], scales.shape[-1] * group
    if (bits := 32 * codes.shape[-1] // columns) not in BITS:
        fault = (
            f"has codes of {list(codes.shape)} and scales of {list(scales.shape)}, which groups of {group} do not give"
        )
        raise api.refuse("wrong-shape", module, fault, _AGAIN)
    codes = folder.take(f"{module}.{CODES}", ["U32"], (*outer, columns * bits // 32))
    parts = {key: folder.take(f"{module}.{key}", [scales.dtype], scales.shape) for key in (SCALES, BIASES)}
    parts = {CODES: codes._replace(dtype="U8", shape=(*outer, columns * bits // 8)), **parts}
    folder.add(api.Weight(f"{module}.weight", (*outer, columns), Affine(bits, group, scales.dtype), parts))
    return bits


def _is_mlx_convolution(weight: api.Weight) -> bool:
    return bool(CONVOLUTION.fullmatch(weight.name)) and weight.shape[2:] == (1,)


def _as_in_transformers(weight: api.Weight, family: Family, is_shifted: bool) -> Iterator[api.Weight]:
    [stored, *_] = weight.parts.values()
    if (stack := _STACK.fullmatch(weight.name)) and len(weight.shape) == 3:
        leaf = family.experts[PROJECTIONS.index(stack[2])]
        for index in range(weight.shape[0]):
            yield weight.at(index)._replace(name=f"{stack[1]}.experts.{index}.{leaf}.weight")
    elif _is_mlx_convolution(weight):
        yield api.dense_weight(weight.name, stored.reshaped((weight.shape[0], 1, weight.shape[1])))
    elif is_shifted and SHIFTED_NORM.fullmatch(weight.name) and len(weight.shape) == 1:
        yield weight._replace(encoding=PlusOne(stored.dtype), parts={CODES: stored.reshaped((1, *weight.shape))})
    else:
        yield weight
