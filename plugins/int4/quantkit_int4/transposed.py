"""What reading AWQ and GPTQ have in common: three transposed tensors, and settings that may differ by module."""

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
_ROTATIONS = ("rotation_config", "spinquant_config")  # auto-round's


@dataclass(frozen=True)
class Transposed(Grouped):
    listed: bool = False
    """Whether there is a g_idx. AWQ and the earliest GPTQ checkpoints have none."""

    def checked(self, zeros: Tensor, advice: str) -> Tensor:
        """Some kernels follow a config that says symmetric and others the tensor, so there is no one right reading."""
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
    """By a module's name or a pattern."""

    def variants(self) -> Iterator[Self]:
        """The settings that some module may have, the usual ones first."""
        yield self
        changes: dict[Any, None] = dict.fromkeys(
            tuple(each.model_dump(exclude_unset=True).items()) for each in self.overrides.values()
        )
        yield from (self.model_copy(update=dict(change)) for change in changes)


class TransposedFormat(FolderFormat):
    writable = False
    sidecar_key: str
    """A key that tells the format in the older sidecar files, which name no method."""

    def detect(self, source: Source) -> bool:
        config = quantization_config(source)
        method = str(config.get("quant_method") or "").lower()
        if method == "auto-round":
            packing = config.get("packing_format") or config.get("backend") or "auto_round:auto_gptq"
            return packing == f"auto_round:auto_{self.name}" and config.get("data_type", "int") == "int"
        return method == self.name or (not method and self.sidecar_key in config)

    @abstractmethod
    def choices(self, source: Source) -> list[Transposed]:
        """The encodings that the config allows, the usual one first. Their `scale_dtype` does not count."""

    @abstractmethod
    def shape_of(self, words: tuple[int, ...], encoding: Transposed) -> tuple[int, int]:
        """Of a weight whose `qweight` has this shape."""

    def open(self, source: Source) -> Checkpoint:
        for key in filter(quantization_config(source).get, _ROTATIONS):
            fault = f"has a {key}, so its weights are right only for inputs that its quantizer's own code rotates"
            raise refuse("unknown-format", source.path, fault, "Start from the unquantized model.")
        folder, choices = Folder(source), self.choices(source)
        for module in folder.modules(".qweight", ".qzeros", ".g_idx"):
            words, scales = folder.peek(f"{module}.qweight", rank=2), folder.peek(f"{module}.scales", FLOATS, 2)
            fitting = [each for each in choices if each.groups(self.shape_of(words.shape, each)[1]) == scales.shape[0]]
            zeros = folder.peek(f"{module}.qzeros", rank=2).shape
            fitting = [each for each in fitting if zeros[1] * 32 == scales.shape[1] * each.bits] or choices[:1]
            # Where the shapes cannot tell two apart, the one that assumes less reads both rightly.
            encoding = replace(
                fitting[0],
                scale_dtype=scales.dtype,
                symmetric=all(each.symmetric for each in fitting),
                shuffled=any(each.shuffled for each in fitting),
                listed=f"{module}.g_idx" in folder,
            )
            folder.take_weight(module, self.shape_of(words.shape, encoding), encoding, _TRANSPOSED)
        for module in folder.modules(".scales"):
            fault = "divides an activation, which the model does only under its quantizer's own code"
            raise refuse("unknown-format", f"{module}.scales", fault, "Start from the unquantized model.")
        return folder.checkpoint(self.name)
