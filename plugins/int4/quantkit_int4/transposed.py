"""The code that the AWQ and GPTQ readers share: three transposed tensors, and settings that may differ by module."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from pydantic import AliasChoices, Field

from quantkit.api import (
    FLOATS,
    Checkpoint,
    CheckpointError,
    Config,
    Folder,
    FolderFormat,
    Source,
    quantization_config,
    refuse,
)
from quantkit_int4.grouped import Grouped

if TYPE_CHECKING:
    from torch import Tensor

_TRANSPOSED = ("qweight", "qzeros", "scales")
_ROTATIONS = ("rotation_config", "spinquant_config")  # config keys that auto-round writes


@dataclass(frozen=True)
class Transposed(Grouped):
    has_g_idx: bool = False
    """Whether there is a g_idx. AWQ and the earliest GPTQ checkpoints have none."""

    def check_zeros(self, zeros: Tensor, advice: str) -> Tensor:
        """Refuse zero points that contradict a symmetric config: some kernels follow the config, others the tensor."""
        if self.symmetric and (zeros != 1 << (self.bits - 1)).any():
            raise CheckpointError(f"The config says symmetric, but the zero points are not the middle code. {advice}")
        return zeros


class Settings(Config):
    bits: int = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(default=128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))
    sym: bool = False
    desc_act: bool = False

    @property
    def group(self) -> int | None:
        return self.group_size if self.group_size > 0 else None


class ModelSettings(Settings):
    overrides: dict[str, Settings] = Field(default={}, validation_alias=AliasChoices("dynamic", "extra_config"))
    """Per-module settings, keyed by module name or pattern."""

    def variants(self) -> Iterator[Self]:
        """Yield the model's default settings, then each distinct override of them."""
        yield self
        changes: dict[Any, None] = dict.fromkeys(
            tuple(each.model_dump(exclude_unset=True).items()) for each in self.overrides.values()
        )
        yield from (self.model_copy(update=dict(change)) for change in changes)


class TransposedFormat(FolderFormat):
    writable = False
    sidecar_key: str
    """A key that identifies this format in older sidecar configs, which have no `quant_method`."""

    def detect(self, source: Source) -> bool:
        config = quantization_config(source)
        method = str(config.get("quant_method") or "").lower()
        if method == "auto-round":
            packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
            return packing == f"auto_round:auto_{self.name}" and config.get("data_type", "int") == "int"
        return method == self.name or (not method and self.sidecar_key in config)

    @abstractmethod
    def allowed_encodings(self, source: Source) -> list[Transposed]:
        """Return the encodings that the config allows, the default first. The caller fills in `scale_dtype`."""

    @abstractmethod
    def weight_shape(self, words: tuple[int, ...], encoding: Transposed) -> tuple[int, int]:
        """Return the shape of the weight whose `qweight` tensor has the shape `words`."""

    def open(self, source: Source) -> Checkpoint:
        for key in filter(quantization_config(source).get, _ROTATIONS):
            problem = f"has a {key}, so it runs correctly only with its quantizer's own code, which rotates the inputs"
            raise refuse("unknown-format", source.path, problem, "Start from the unquantized model.")
        folder, allowed = Folder(source), self.allowed_encodings(source)
        for module in folder.modules(".qweight", ".qzeros", ".g_idx"):
            words, scales = folder.peek(f"{module}.qweight", rank=2), folder.peek(f"{module}.scales", FLOATS, 2)
            fitting = [
                each for each in allowed if each.groups(self.weight_shape(words.shape, each)[1]) == scales.shape[0]
            ]
            zeros = folder.peek(f"{module}.qzeros", rank=2).shape
            fitting = [each for each in fitting if zeros[1] * 32 == scales.shape[1] * each.bits] or allowed[:1]
            # If the shapes fit several encodings, use the most general one, which decodes all of them correctly.
            encoding = replace(
                fitting[0],
                scale_dtype=scales.dtype,
                symmetric=all(each.symmetric for each in fitting),
                act_order=any(each.act_order for each in fitting),
                has_g_idx=f"{module}.g_idx" in folder,
            )
            folder.take_weight(module, self.weight_shape(words.shape, encoding), encoding, _TRANSPOSED)
        for module in folder.modules(".scales"):
            problem = "scales an activation, which only its quantizer's own model code does"
            raise refuse("unknown-format", f"{module}.scales", problem, "Start from the unquantized model.")
        return folder.checkpoint(self.name)
