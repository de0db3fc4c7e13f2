"""FP8 and INT8 in compressed-tensors: the base classes of `ct-fp8` and `int8`."""

from collections.abc import Iterable

from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.dtypes import FLOATS
from quantkit.core.encoding import Encoding
from quantkit.core.names import some_of
from quantkit.encodings.scaled import CODES, FP8, SCALES, Scaled
from quantkit.formats.base import Request
from quantkit.formats.compressed.config import CONTAINERS, Group, compressed_config, eight_bit_group
from quantkit.formats.compressed.format import CompressedFormat
from quantkit.formats.compressed.scheme import CompressedScheme
from quantkit.formats.hf.reader import Folder
from quantkit.formats.hf.scheme import ScaledScheme, StaticScale
from quantkit.formats.hf.selection import Selection
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.io.source import Source
from quantkit.kernels.operand import TENSOR, Block


class EightBitFormat(CompressedFormat):
    codes: str

    def reads(self, group: Group) -> bool:
        return group.is_eight_bit

    def take(self, folder: Folder, groups: list[Group]) -> None:
        """Take nothing: `Folder.read_rest` reads the 8-bit weights of every compressed-tensors folder."""

    def detect(self, source: Source) -> bool:
        if (config := compressed_config(source)) is None:
            return False
        groups = config.groups.values()
        # A config with only a KV-cache scheme counts as FP8.
        first = next((group.weights.codes for group in groups if group.weights), FP8)
        return first == self.codes and all(map(self.reads, groups))


class EightBitScheme(CompressedScheme, ScaledScheme):
    def __init__(
        self, checkpoint: Checkpoint, request: Request, codes: str, block: Block, static: bool = False
    ) -> None:
        super().__init__(checkpoint, request)
        self.codes, self.block, self.static, self.container = codes, block, static, CONTAINERS[codes]

    def arguments(self) -> Json:
        return eight_bit_group(self.codes, self.block, not self.static)

    def input_scale(self, module: str) -> StaticScale | None:
        return StaticScale(module, f"{module}.input_scale", self.model_dtype) if self.static else None

    def encoding(self, source: Weight) -> Encoding:
        # transformers casts scales to the model's dtype, so new scales use that dtype. Copied scales stay exact.
        stored = source.encoding
        if isinstance(stored, Scaled) and stored.codes == self.codes and stored.block in (self.block, TENSOR):
            return Scaled(self.codes, self.block, stored.scale_dtype if stored.scale_dtype in FLOATS else "F32")
        return Scaled(self.codes, self.block, self.model_dtype)

    def tensors(self, source: Weight, encoding: Encoding) -> dict[str, TensorSpec]:
        scales = encoding.parts(source.matrix_shape)[SCALES]
        shape = (1,) if self.block == TENSOR else scales.shape
        return {
            CODES: TensorSpec(f"{source.module}.weight", self.codes, source.shape),
            SCALES: TensorSpec(f"{source.module}.weight_scale", scales.dtype, shape),
        }

    def warnings(self, selection: Selection) -> Iterable[str]:
        yield from super().warnings(selection)
        wider = Scaled(self.codes, self.block, "F32")
        narrowed = [each.module for each in selection.quantized if self.encoding(each) == wider]
        if narrowed and self.model_dtype != "F32":
            yield (
                f"The source's scales are carried over as float32 in {some_of(narrowed)}. Engines use them as "
                "they are; transformers rounds them to the model's dtype unless it dequantizes."
            )
