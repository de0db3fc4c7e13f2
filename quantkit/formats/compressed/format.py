"""The base class of the formats that read, validate and write a compressed-tensors folder."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from quantkit.architectures.config import model_dtype_of, model_type, text_config
from quantkit.architectures.fusion import expert_layer
from quantkit.architectures.registry import quirks_of
from quantkit.core.checkpoint import Activations, Checkpoint, Weight
from quantkit.core.engines import FOLDER_ENGINES, TRANSFORMERS, Scope, engine_names
from quantkit.core.errors import Finding, refusal, refuse
from quantkit.core.layout import Layout
from quantkit.core.units import Unit
from quantkit.encodings.integer_inputs import IntegerInputs
from quantkit.encodings.scaled import INT8
from quantkit.formats.base import Request
from quantkit.formats.compressed.config import Arguments, CompressedConfig, Group, compressed_config
from quantkit.formats.compressed.dialect import CompressedDialect, LoadCheck
from quantkit.formats.compressed.groups import assign_groups
from quantkit.formats.compressed.mixed import UNQUANTIZED, Mixer
from quantkit.formats.dense import DenseFormat
from quantkit.formats.hf.configs import quantization_config
from quantkit.formats.hf.coverage import check_coverage
from quantkit.formats.hf.format import FolderFormat
from quantkit.formats.hf.reader import DeclaredScheme, Folder
from quantkit.formats.hf.rules import check_folder
from quantkit.formats.hf.rules.dialect import use_instead
from quantkit.formats.hf.scheme import Scheme
from quantkit.formats.hf.selection import Selection
from quantkit.formats.registry import formats_by_precedence
from quantkit.io.source import Source
from quantkit.kernels.operand import Block


@dataclass(frozen=True)
class Loading:
    """An engine and a weight that it is to load: the argument of `CompressedFormat.unloadable`."""

    engine: str
    weight: Weight
    among_experts: bool
    """Whether the weight is in a routed expert that the engine merges with its layer's others into one module."""
    model_type: str
    """The `model_type` of the language model."""
    model_dtype: str


class CompressedFormat(FolderFormat):
    """A compressed-tensors format. Subclasses define `reads` and `take`; other formats' groups are read for them."""

    engines: ClassVar[tuple[str, ...]] = FOLDER_ENGINES

    @abstractmethod
    def reads(self, group: Group) -> bool:
        """Return whether this config group is in this format."""

    @abstractmethod
    def take(self, folder: Folder, groups: list[Group]) -> None:
        """Take from `folder` the weights of `groups`, which are the groups that `reads` accepted."""

    def activations(self, inputs: Arguments) -> Activations:
        """Interpret the config's `input_activations`. The default supports 8 bits, and integers by token."""
        by_token = (inputs.type, inputs.layout, inputs.dynamic) == ("int", "token", True)
        if by_token and 2 <= inputs.num_bits <= 8 and (inputs.num_bits, inputs.symmetric) != (8, True):
            return Activations(INT8, rounding=IntegerInputs(inputs.num_bits, inputs.symmetric))
        known = inputs.num_bits == 8 and inputs.symmetric and inputs.scale_dtype != "torch.uint8"
        obstacle = None if known else "they are not symmetric 8-bit numbers with float scales"
        return Activations(inputs.codes, inputs.layout, bool(inputs.dynamic), inputs.group_size, obstacle=obstacle)

    def variant(self, groups: list[Group]) -> str:
        """Return a folder's variant, given the groups that `reads` accepted. The default is the bare name."""
        return ""

    def unloadable(self, case: Loading) -> str | None:
        """Return why an engine cannot load a weight, as a clause, or None. `convert` and `validate` report it."""
        return None

    def alternative(self, case: Loading) -> str:
        """Return the `--to` value to recommend where a weight is `unloadable`. Options may follow it."""
        return "ct-fp8"

    def check_weights(self, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        """Run further checks on this format's weights. In a folder of mixed formats, there are others beside them."""
        return ()

    def mixed_variant(self, given: str) -> str | None:
        return given or self.variants[0]

    def units(self, checkpoint: Checkpoint, request: Request) -> list[Unit]:
        scheme, selection = super().choose_scheme(checkpoint, request)
        check_coverage(selection, request.allow)
        return Mixer(self, scheme, selection).free_units()

    def choose_scheme(self, checkpoint: Checkpoint, request: Request) -> tuple[Scheme, Selection]:
        return Mixer(self, *super().choose_scheme(checkpoint, request)).apply()

    def layout(self, checkpoint: Checkpoint, request: Request) -> Layout:
        if request.types and set(request.types.values()) <= set(UNQUANTIZED):
            scheme, selection = self.choose_scheme(checkpoint, request)
            if not selection.quantized:  # unless a module is pinned to another type
                dense = DenseFormat(scheme.model_dtype)
                layout = dense.layout(checkpoint, replace(request, skip=()))
                warning = (
                    f"Every module has the type {dense.name}, so the output is unquantized, and no option applies."
                )
                return replace(layout, types=dict(selection.types), warnings=[*layout.warnings, warning])
        return super().layout(checkpoint, request)

    def detect(self, source: Source) -> bool:
        config = compressed_config(source)
        return config is not None and any(map(self.reads, config.groups.values()))

    def open(self, source: Source) -> Checkpoint:
        config, folder = compressed_config(source), Folder(source)
        assert config
        groups = list(config.groups.values())
        readers = self._readers(source, config)
        assigned = assign_groups(folder, groups) if len(groups) > 1 else {}
        for group, reader in readers.items():
            modules = {module for module, each in assigned.items() if each == group}
            reader.take(folder.only(modules.__contains__), [group])
        own = list(filter(self.reads, groups))
        if own or not groups:  # a planned mix may have no module left in this format
            self.take(folder.only(lambda module: module not in assigned), own)
        schemes = {
            group: readers.get(group, self).activations(inputs) if (inputs := group.input_activations) else None
            for group in groups
        }
        activations = next(filter(None, schemes.values()), None)
        if differ := len(set(schemes.values())) > 1:
            activations = activations and activations._replace(obstacle="they differ between the config's groups")
        label = self.spell(self.variant(own))
        checkpoint = folder.read_rest(
            DeclaredScheme(label, _allowed_blocks(source, groups), activations, config.fp8_cache)
        )
        by_module = {module: schemes[group] for module, group in assigned.items()} if differ else {}
        return replace(checkpoint, native=config, module_activations=by_module)

    def _readers(self, source: Source, config: CompressedConfig) -> dict[Group, "CompressedFormat"]:
        """Return the format that reads each group, except for FP8 and INT8 ones, which need none."""
        readers = {}
        for key, group in config.groups.items():
            if group.is_eight_bit:
                continue
            others = () if self.reads(group) else (each.item for each in formats_by_precedence())
            found = (each for each in (self, *others) if isinstance(each, CompressedFormat) and each.reads(group))
            if (reader := next(found, None)) is None:
                fault = f"mixes {self.name} with a scheme that no installed format reads, in {key}"
                raise refuse("unknown-format", source.path, fault, "Start from the unquantized model.")
            readers[group] = reader
        return readers

    def validate(self, source: Source, checkpoint: Checkpoint, scope: Scope) -> Iterable[Finding]:
        config = checkpoint.native
        assert isinstance(config, CompressedConfig)
        readers = self._readers(source, config)
        groups = assign_groups(Folder(source), list(config.groups.values())) if {*readers.values()} - {self} else {}
        check = self._load_check(checkpoint, {module: readers.get(group, self) for module, group in groups.items()})
        yield from check_folder(
            source, checkpoint, scope, CompressedDialect(quantization_config(source), checkpoint, check)
        )
        for reader in dict.fromkeys((self, *readers.values())):
            yield from reader.check_weights(checkpoint, scope)

    def _load_check(self, checkpoint: Checkpoint, readers: dict[str, "CompressedFormat"]) -> LoadCheck:
        """Return a function that calls `unloadable` for this model, and turns its answer into a finding."""
        quirks = quirks_of(checkpoint.config)
        splits = quirks.split_under_compressed_tensors
        model = model_type(text_config(checkpoint.config)), model_dtype_of(checkpoint)

        def check(engine: str, weight: Weight) -> Finding | None:
            layer = None if splits and engine == TRANSFORMERS else expert_layer(weight.name)
            case = Loading(engine, weight, bool(layer), *model)
            reader = readers.get(weight.module, self)
            if not (reason := reader.unloadable(case)):
                return None
            code = "experts-unsupported" if layer else "module-unsupported"
            message = f"In {engine_names([engine])}, {reason}."
            needs_fp8 = engine == TRANSFORMERS and quirks.reshaped_at_load
            remedy = use_instead(engine, "ct-fp8" if needs_fp8 else reader.alternative(case))
            return Finding(code, layer or weight.module, message, remedy, engines=(engine,), repairable=True)

        return check


def _allowed_blocks(source: Source, groups: list[Group]) -> dict[str, tuple[Block, ...]]:
    blocks: dict[str, tuple[Block, ...]] = {}
    for weights in (group.weights for group in groups if group.is_eight_bit):
        assert weights and weights.block
        if not weights.symmetric:
            message = f"{source.path} has asymmetric FP8 weights."
            raise refusal(Finding("unknown-format", "symmetric", message, "quantkit reads symmetric ones only."))
        blocks[weights.codes] = (*blocks.get(weights.codes, ()), weights.block)
    return blocks
