"""gpt-oss's `quant_method: mxfp4`: stacked experts, each matrix stored as [out, in] but used as [in, out]."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantkit.api import (
    EXPERTS_ONLY,
    Band,
    Checkpoint,
    CheckpointError,
    Encoding,
    Finding,
    Folder,
    FolderFormat,
    Json,
    Part,
    Request,
    Scheme,
    Scope,
    Selection,
    Source,
    StoredTensor,
    TensorSpec,
    UsageError,
    Weight,
    quantization_config,
)
from quantkit_microscaling.encodings import SCALES, Microscaled
from quantkit_microscaling.grids import MXFP4

if TYPE_CHECKING:
    from torch import Tensor

_ROW_GROUPS = Microscaled(MXFP4)
_CODES = _ROW_GROUPS.codes_key
_EXPERTS = ".experts."
_ALL_OR_NONE = "vLLM and SGLang take the experts of every layer for MXFP4"


@dataclass(frozen=True)
class ColumnGroups(Encoding):
    """MXFP4 whose groups run down the columns."""

    @property
    def label(self) -> str:
        return MXFP4.name

    def parts(self, shape: tuple[int, int]) -> dict[str, Part]:
        rows, columns = shape
        return {key: Part("U8", (rows // step, columns), step) for key, step in ((_CODES, 2), (SCALES, MXFP4.group))}

    def transposed(self) -> Encoding:
        return _ROW_GROUPS

    def decode(self, band: Band) -> Tensor:
        parts = {key: part.T.contiguous() for key, part in band.parts.items()}
        return Band(_ROW_GROUPS, (band.shape[1], band.shape[0]), parts).decode().T.contiguous()


def is_gpt_oss(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") == "gpt_oss"


def _is_expert_matrix(weight: Weight) -> bool:
    return _EXPERTS in weight.name and not weight.name.endswith("bias")


class _GptOssScheme(Scheme):
    own_stacks = True

    def encoding(self, source: Weight) -> Encoding:
        return _ROW_GROUPS

    def obstacle(self, source: Weight, fused: bool) -> str | None:
        return super().obstacle(source, fused) if _EXPERTS in source.name else EXPERTS_ONLY

    def stack_tensors(self, name: str, experts: int, shape: tuple[int, int]) -> dict[str, TensorSpec]:
        groups = experts, shape[0], shape[1] // MXFP4.group
        blocks = TensorSpec(f"{name}_blocks", "U8", (*groups, MXFP4.group // 2))
        return {_CODES: blocks, SCALES: TensorSpec(f"{name}_scales", "U8", groups)}

    def kv_scales(self) -> dict[str, StoredTensor]:
        return {}

    def quantization_config(self, selection: Selection) -> Json:
        if name := next((each.name for each in selection.others if _is_expert_matrix(each)), None):
            raise CheckpointError(f"{name} would stay unquantized, but {_ALL_OR_NONE}. Skip none of the experts.")
        others = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": others}

    def notes(self, selection: Selection) -> Iterable[str]:
        yield "Only the experts are quantized, in the layout that gpt-oss is published in."


class GptOssMxfp4(FolderFormat):
    name = "gpt-oss-mxfp4"
    summary = "MXFP4 experts in stacks, as gpt-oss ships them. Converting gpt-oss to mxfp4 writes it."
    writable = False  # under this name: `--to mxfp4` writes it
    engines = ("vllm", "sglang", "transformers")

    def detect(self, source: Source) -> bool:
        return str(quantization_config(source).get("quant_method")).lower() == "mxfp4"

    def open(self, source: Source) -> Checkpoint:
        folder = Folder(source)
        for stack in folder.modules("_blocks", "_scales"):
            experts, outputs, groups, _ = folder.peek(f"{stack}_blocks", rank=4).shape
            codes = folder.take(f"{stack}_blocks", ["U8"], (experts, outputs, groups, MXFP4.group // 2))
            scales = folder.take(f"{stack}_scales", ["U8"], (experts, outputs, groups))
            inputs = groups * MXFP4.group
            parts = {_CODES: codes.reshaped((experts, outputs, inputs // 2)).transposed(), SCALES: scales.transposed()}
            folder.add(Weight(stack, (experts, inputs, outputs), ColumnGroups(), parts))
        return folder.checkpoint(self.name)

    def scheme(self, checkpoint: Checkpoint, request: Request) -> Scheme:
        if chosen := next((key for key, value in request.options if value not in (None, "none")), None):
            raise UsageError(f"gpt-oss's layout of mxfp4 has no place for -o {chosen}. Leave it out.")
        return _GptOssScheme(checkpoint, request)

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        yield from super().validate(source, checkpoint, scope)
        experts = filter(_is_expert_matrix, checkpoint.weights.values())
        plain = next((each.name for each in experts if not each.encoding.quantized), None)
        if plain and checkpoint.is_quantized and (servers := tuple(scope.among("vllm", "sglang"))):
            message, remedy = f"{plain} is unquantized, but {_ALL_OR_NONE}.", "Convert it to bf16, then to mxfp4."
            yield Finding("experts-unsupported", plain, message, remedy, engines=servers)
        if "float16" in (checkpoint.config.get("dtype"), checkpoint.config.get("torch_dtype")) and scope.among("vllm"):
            message = "In vLLM, mxfp4 runs only with the dtype set to bfloat16, and the config names float16."
            yield Finding(
                "config-rejected", "dtype", message, "Serve it with `--dtype bfloat16`.", "warning", ("vllm",), True
            )
