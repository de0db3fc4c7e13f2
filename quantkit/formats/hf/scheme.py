"""Schemes: how a format quantizes, names and configures the weights of a Hugging Face folder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from quantkit.architectures.config import hidden_size, model_dtype_of
from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.parallel import splits, tensor_parallel_sizes
from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.layout import INPUTS
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Request
from quantkit.formats.hf.blocks import BLOCK_SIZES, unsupported_reason
from quantkit.formats.hf.selection import Selection
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.kernels.operand import Block

_ALIGNMENT = 16  # the engines' per-channel and per-tensor kernels need rows and columns in multiples of this


class StaticScale(NamedTuple):
    """A one-element scale tensor whose value calibration measures."""

    module: str
    name: str
    dtype: str
    rule: Callable[[float], float] | None = None
    """Maps the absmax seen in calibration to the stored value. By default, to an FP8 scale."""
    kind: str = INPUTS


class Scheme(ABC):
    """The choices for quantizing one checkpoint. Subclasses define `encoding` and `quantization_config`."""

    own_stacks = False
    """Whether the format has its own layout for stacked experts, which `stack_tensors` gives."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        self.checkpoint = checkpoint
        self.request = request
        self.quirks = quirks_of(checkpoint.config)
        self.model_dtype = model_dtype_of(checkpoint)

    @property
    def hidden_size(self) -> int | None:
        return hidden_size(self.checkpoint.config)

    @abstractmethod
    def encoding(self, source: Weight) -> Encoding: ...

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        """Return the tensor that stores each of the encoding's parts. By default its name is `{module}.{key}`."""
        parts = encoding.parts(source.matrix_shape).items()
        return {key: TensorSpec(f"{source.module}.{key}", part.dtype, part.shape) for key, part in parts}

    def stack_tensors(self, name: str, experts: int, shape: tuple[int, int]) -> dict[str, TensorSpec]:
        """Return the tensor that stores each part of a stack of [out, in] matrices, as any reshape of [experts, …]."""
        raise NotImplementedError

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        """Return why a projection must stay unquantized, or None. `fused` says that engines fuse it with others."""
        (rows, columns), (down, across) = source.matrix_shape, self.encoding(source).multiples
        return f"{rows}x{columns} is not a multiple of {down}x{across}" if rows % down or columns % across else None

    @abstractmethod
    def quantization_config(self, selection: Selection) -> Json: ...

    def kv_scales(self) -> dict[str, StoredTensor]:
        """Return the checkpoint's KV-cache scales that the format can store."""
        return self.checkpoint.kv_scales

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        """Return the scales that calibration must measure."""
        return ()

    def carried_scales(self, selection: Selection) -> Iterable[Weight]:
        """Return the checkpoint's `input_scales` that the output keeps, as unquantized weights under new names."""
        return ()

    @property
    def wants_split_experts(self) -> bool:
        """Whether transformers needs separate tensors for each expert under this format, even unquantized ones."""
        return False

    def chosen_options(self) -> dict[str, object]:
        return {}

    def smaller_sizes(self) -> Iterable[tuple[str, int]]:
        """Return the options, with values, to try in turn if this scheme would leave most weights unquantized."""
        return ()

    def notes(self, selection: Selection) -> Iterable[str]:
        return ()

    def warnings(self, selection: Selection) -> Iterable[str]:
        return ()


class ScaledScheme(Scheme):
    """Base of the FP8 and INT8 schemes, under both `quant_method: fp8` and compressed-tensors."""

    codes: str
    block: Block
    allows_short_block = True
    """Whether every engine reads `kv_a_proj_with_mqa` with a short last block, which is how DeepSeek ships it."""

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        leaf = source.module.rpartition(".")[2]
        size, stored = self.block.columns, source.encoding
        if reason := unsupported_reason(self.quirks, self.block, source, fused):
            return reason
        if isinstance(stored, Scaled) and (stored.codes, stored.block) == (self.codes, self.block):
            return None  # the source already has this shape in these blocks
        rows, columns = source.shape
        multiple = size or _ALIGNMENT
        short_last_block = size and leaf == MLA_PAIR[1] and self.allows_short_block
        if columns % multiple or (rows % multiple and not short_last_block):
            return f"{rows}x{columns} is not a multiple of {multiple}"
        return None

    def chosen_options(self) -> dict[str, object]:
        return {"block": self.block.columns} if self.block.columns else {}

    def smaller_sizes(self) -> Iterable[tuple[str, int]]:
        return [("block", size) for size in BLOCK_SIZES if size < (self.block.columns or 0)]

    def notes(self, selection: Selection) -> Iterable[str]:
        if size := self.block.columns:
            config = self.checkpoint.config
            sizes = tensor_parallel_sizes(splits(selection.quantized, config, (size, size)), config)
            yield f"The blocks divide at tensor-parallel size {', '.join(map(str, sizes))}."

    def warnings(self, selection: Selection) -> Iterable[str]:
        if (size := self.block.columns) and size != BLOCK_SIZES[0]:
            hidden = self.hidden_size or BLOCK_SIZES[0]
            sides = (hidden, *(side for each in selection.quantized for side in each.shape[::-1]))
            side = next((each for each in sides if each % BLOCK_SIZES[0]), None)
            why = f", as 128 does not divide the {'hidden size' if side == hidden else 'width'} {side}" if side else ""
            yield f"Blocks are {size}x{size}{why}. Engines have slower kernels for them."
        if self.checkpoint.activations is None and any(each.encoding.quantized for each in selection.quantized):
            yield "The source quantizes only weights. Engines will quantize this output's activations too."
