"""What a format decides about a quantized Hugging Face folder. `quantized` lays the folder out from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from quantkit.architectures.config import hidden_size
from quantkit.architectures.family import family_of
from quantkit.architectures.precision import model_dtype_of
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.layout import INPUTS
from quantkit.core.stored_tensor import StoredTensor
from quantkit.formats.base import Request
from quantkit.formats.hf.selection import Selection
from quantkit.io.containers.safetensors import TensorSpec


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
