"""What a format decides about a quantized Hugging Face folder. `quantized` lays the folder out from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from quantkit.architectures.config import hidden_size
from quantkit.architectures.family import family_of
from quantkit.architectures.fusion import MLA_PAIR
from quantkit.architectures.parallel import splits, tensor_parallel_sizes
from quantkit.architectures.precision import model_dtype_of
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.layout import INPUTS
from quantkit.core.names import some_of
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.scaled import Scaled
from quantkit.formats.base import Request
from quantkit.formats.hf.blocks import BLOCK_SIZES, unsupported_reason
from quantkit.formats.hf.selection import Selection
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.kernels.operand import Block

_ALIGNMENT = 16  # of both sides, for the engines' channel and tensor kernels


class StaticScale(NamedTuple):
    """A tensor of one number that calibration is to measure."""

    module: str
    name: str
    dtype: str
    rule: Callable[[float], float] | None = None
    """From the largest magnitude that the text gave to the value that is stored. By default an FP8 scale."""
    kind: str = INPUTS


class Scheme(ABC):
    """One way to quantize one checkpoint. Subclasses give `encoding` and `quantization_config`."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        self.checkpoint = checkpoint
        self.request = request
        self.family = family_of(checkpoint.config)
        self.model_dtype = model_dtype_of(checkpoint)

    @property
    def hidden_size(self) -> int | None:
        return hidden_size(self.checkpoint.config)

    @abstractmethod
    def encoding(self, source: Weight) -> Encoding: ...

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        """How each of the encoding's parts is stored. By default under the module's name and its key."""
        parts = encoding.parts(source.matrix_shape).items()
        return {key: TensorSpec(f"{source.module}.{key}", part.dtype, part.shape) for key, part in parts}

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        """Why this projection must stay unquantized, if there is a reason. Engines load it with others if `fused`."""
        (rows, columns), (down, across) = source.matrix_shape, self.encoding(source).multiples
        return f"{rows}x{columns} is not a multiple of {down}x{across}" if rows % down or columns % across else None

    @abstractmethod
    def quantization_config(self, selection: Selection) -> Json: ...

    def kv_scales(self) -> dict[str, StoredTensor]:
        """Those of the checkpoint's KV-cache scales that the format can hold."""
        return self.checkpoint.kv_scales

    def static_scales(self, selection: Selection) -> Iterable[StaticScale]:
        """The scales for calibration to measure."""
        return ()

    def carried_scales(self, selection: Selection) -> Iterable[Weight]:
        """Those of the checkpoint's `input_scales` that the output keeps, as unquantized weights under new names."""
        return ()

    @property
    def wants_split_experts(self) -> bool:
        """Whether transformers builds this model's experts one by one under this format, quantized or not."""
        return False

    def chosen_options(self) -> dict[str, object]:
        return {}

    def notes(self, selection: Selection) -> Iterable[str]:
        return ()

    def warnings(self, selection: Selection) -> Iterable[str]:
        return ()


class ScaledScheme(Scheme):
    codes: str
    block: Block

    def has_same_blocks(self, source: Weight) -> bool:
        encoding = source.encoding
        return isinstance(encoding, Scaled) and (encoding.codes, encoding.block) == (self.codes, self.block)

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        leaf = source.module.rpartition(".")[2]
        size = self.block.columns
        if reason := unsupported_reason(self.family, self.block, source, fused):
            return reason
        if self.has_same_blocks(source):
            return None  # its shape is no more of an obstacle than it was in the source
        rows, columns = source.shape
        multiple = size or _ALIGNMENT
        short_last_block = size and leaf == MLA_PAIR[1]  # as DeepSeek ships it
        if columns % multiple or (rows % multiple and not short_last_block):
            return f"{rows}x{columns} is not a multiple of {multiple}"
        return None

    def chosen_options(self) -> dict[str, object]:
        return {"block": self.block.columns} if self.block.columns else {}

    def notes(self, selection: Selection) -> Iterable[str]:
        if size := self.block.columns:
            config = self.checkpoint.config
            sizes = tensor_parallel_sizes(splits(selection.quantized, config, (size, size)), config)
            yield f"The blocks divide at tensor-parallel size {', '.join(map(str, sizes))}."

    def warnings(self, selection: Selection) -> Iterable[str]:
        size = self.block.columns
        if size and size != BLOCK_SIZES[0]:
            hidden = self.hidden_size or BLOCK_SIZES[0]
            why = f", as 128 does not divide the hidden size {hidden}" if hidden % 128 else ""
            yield f"Blocks are {size}x{size}{why}. vLLM and SGLang have slower kernels for them."
        if size and (short := [each.module for each in selection.quantized if each.shape[1] % size]):
            yield f"Engines refuse input sizes that the blocks do not divide, as the source has: {some_of(short)}."
        if self.checkpoint.activations is None and any(each.encoding.quantized for each in selection.quantized):
            yield "The source quantizes only weights. Engines will quantize this output's activations too."
