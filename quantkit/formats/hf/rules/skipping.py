"""Check the skip list against the stored tensors, under each engine's matching rules.

Engines cast weights at load without applying scales, so a wrongly listed module gives wrong answers and no error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantkit.architectures.config import integer
from quantkit.architectures.embeddings import has_lm_class
from quantkit.architectures.experts import PROJECTIONS
from quantkit.architectures.fusion import expert_layer, fused_groups
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.registry import missing_prefix, quirks_of, server_name
from quantkit.architectures.roles import Role, is_matrix, is_mtp_tensor, role_of, tower_of
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, Scope
from quantkit.core.errors import CheckpointError, Finding, Severity
from quantkit.formats.hf.rules.dialect import Dialect, Matcher, engine_findings
from quantkit.formats.hf.selection import in_memory_names, with_prefix


class Module(NamedTuple):
    """A unit that an engine quantizes or skips as a whole: one matrix, or all the experts of a layer."""

    name: str
    role: Role
    quantized: bool
    fused_names: tuple[str, ...] = ()
    first_expert: tuple[str, ...] = ()


def check_skip_list(checkpoint: Checkpoint, scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    modules = _list_modules(checkpoint)
    faults: dict[tuple[str, str, str, Severity], list[str]] = defaultdict(list)
    for engine in scope.engines:
        try:
            checker = _SkipListChecker(checkpoint, dialect, engine, modules)
            # Where transformers' own model is at hand, it names the linear layers, and only the experts are guessed.
            exact = engine == TRANSFORMERS and not dialect.renames_entries
            if linears := _linear_layers(checkpoint, scope) if exact else []:
                checked = [(each, checker.check(each, [each.name])) for each in linears]
                checked += [(each, checker.check(each)) for each in modules if each.role == Role.EXPERT]
            else:
                checked = [(each, checker.check(each)) for each in modules]
            for module, fault in checked:
                if fault:
                    faults[module.name, *fault].append(engine)
        except CheckpointError as error:
            for each in error.findings:
                faults[each.subject, each.code, each.message, each.severity].append(engine)
    for (name, code, message, severity), engines in faults.items():
        yield from engine_findings(engines, code, name, message, dialect.repair, severity)


def _linear_layers(checkpoint: Checkpoint, scope: Scope) -> list[Module]:
    """Return the linear layers of transformers' model under their in-memory names, or none if it was not built."""
    comparison = None if scope.planned else compare_with_transformers(checkpoint)
    if not comparison or comparison.missing:
        return []
    quantized = {name for name, weight in checkpoint.weights.items() if weight.encoding.quantized}
    layers = comparison.linears.items()
    return [Module(name, Role.PROJECTION, not quantized.isdisjoint(stored)) for name, stored in layers]


def _list_modules(checkpoint: Checkpoint) -> list[Module]:
    matrices: dict[str, Weight] = {}
    layers: dict[str, list[Weight]] = defaultdict(list)
    for name, weight in checkpoint.weights.items():
        if (layer := expert_layer(name)) and len(weight.shape) > 1 and not name.endswith("bias"):
            layers[layer].append(weight)
        elif is_matrix(weight):
            matrices[weight.module] = weight
    fused = {module: group.names for group in fused_groups(matrices) for module in group.modules}
    modules = [Module(name, role_of(w), w.encoding.quantized, fused.get(name, ())) for name, w in matrices.items()]
    for layer, weights in layers.items():
        first = tuple(weight.module for weight in weights if weight.name.startswith(f"{layer}.0."))
        quantized = any(weight.encoding.quantized for weight in weights)
        modules.append(Module(layer, Role.EXPERT, quantized, first_expert=first))
    may_generate = (
        has_lm_class(checkpoint.config) if checkpoint.config.get("architectures") else bool(checkpoint.config)
    )
    if may_generate and not any(module.role == Role.HEAD for module in modules):
        modules.append(Module("lm_head", Role.HEAD, quantized=False))  # transformers builds a tied head too
    return modules


class _SkipListChecker:
    """Works out which modules one engine would quantize, and compares that with how they are stored."""

    def __init__(self, checkpoint: Checkpoint, dialect: Dialect, engine: str, modules: list[Module]) -> None:
        self.dialect = dialect
        self.engine = engine
        self.config = checkpoint.config
        self.quirks = quirks_of(checkpoint.config)
        self.layers = integer(checkpoint.config, "num_hidden_layers")
        self.multimodal = any(module.role == Role.TOWER for module in modules)
        self.prefix = missing_prefix(checkpoint.config, [module.name for module in modules])
        self.has_head = any(module.role == Role.HEAD for module in modules)
        self.skips: Matcher = dialect.skips(engine)
        self.named_layers = {expert_layer(entry): entry for entry in dialect.entries(engine)}

    def check(self, module: Module, known_names: Sequence[str] = ()) -> tuple[str, str, Severity] | None:
        name, key = module.name, self.dialect.list_key
        severity = self._severity(module)
        linear = module.role != Role.EMBEDDING and (module.role != Role.HEAD or self.engine == TRANSFORMERS)
        names = list(known_names) or self._engine_names(module)
        targeted = any(self.dialect.targets(self.engine, each, linear) for each in names)
        if module.quantized:
            if self.engine == TRANSFORMERS and is_mtp_tensor(name, self.layers):
                return None
            if entry := self._matching_entry(module, names[:1] if self.multimodal else names, any_one=True):
                message = f"the entry {entry!r} of {key} matches {name}, which is quantized."
                return "skip-hits-quantized", message, "error"
            if not targeted or self._always_unquantized(module):
                return "not-targeted", f"{name} is built unquantized, but it is stored quantized.", "error"
        elif severity and not self._matching_entry(module, names, any_one=not self.dialect.probes_first_expert):
            if targeted:
                message = f"no entry of {key} matches {name}, which is stored unquantized, so it would be misread."
                return "skip-missing", message, severity
            if self.engine == SGLANG and module.role in (Role.PROJECTION, Role.EXPERT):
                return "not-targeted", f"{name} does not load, since neither the targets nor {key} match it.", severity
        return None

    def _always_unquantized(self, module: Module) -> bool:
        """Return whether the engine builds the module unquantized whatever the config says."""
        if module.name.rpartition(".")[2] in ("shared_expert_gate", "weights_proj"):
            return self.engine in SERVERS
        if module.role == Role.TOWER:
            return self.engine in self.quirks.unquantized_towers
        return module.role == Role.ROUTER and self.engine in self.quirks.unquantized_routers

    def _severity(self, module: Module) -> Severity | None:
        """Return the severity of omitting this unquantized module from the list, or None if that is harmless."""
        leaf, in_transformers = module.name.rpartition(".")[2], self.engine == TRANSFORMERS
        if is_mtp_tensor(module.name, self.layers):
            return "warning" if module.role in (Role.PROJECTION, Role.EXPERT) and not in_transformers else None
        if self._always_unquantized(module) or (module.role == Role.TOWER and "embed" in leaf):
            return None
        if module.role == Role.TOWER and self.engine not in self.quirks.quantized_towers:
            return "warning"  # whether engines quantize a tower, and its names, vary by model
        return "warning" if module.role == Role.UNKNOWN else "error"

    def _server_name(self, name: str) -> str:
        return server_name(self.config, self.engine, name) if self.engine in SERVERS else name

    def _engine_names(self, module: Module) -> list[str]:
        """Return the names that the engine may use for the module, the likeliest first."""
        name = self._server_name(module.name)
        if self.engine == TRANSFORMERS and name.endswith(".lm_head"):
            return ["lm_head", name]
        if self.prefix and self.has_head:
            name = with_prefix(name, self.prefix)
        elif self.prefix and self.engine in SERVERS:
            return [with_prefix(name, self.prefix), name]  # for some models, the entries get the prefix too
        renamed = in_memory_names(name, self.quirks, self.multimodal)
        if self.engine == TRANSFORMERS and not self.dialect.renames_entries and self.quirks.renames:
            return [*renamed, name] if self.multimodal or not renamed else renamed
        if not self.multimodal:
            return [name]
        return [name, *renamed, *([name.removeprefix("model."), f"model.{name}"] if tower_of(name) else ())]

    def _matching_entry(self, module: Module, names: list[str], any_one: bool) -> str | None:
        """Return the entry that skips the module. Unless `any_one`, all of expert 0's projections must be listed."""
        if module.role != Role.EXPERT:
            fused = module.fused_names if self.engine in SERVERS else ()
            fused = tuple(with_prefix(self._server_name(name), self.prefix) for name in fused)
            return next(filter(None, map(self.skips, (*names, *fused))), None)
        for layer in names:
            whole = self.engine == TRANSFORMERS or not self.dialect.probes_first_expert
            if whole and (entry := self.skips(layer) or self.named_layers.get(layer)):
                return entry
            canonical = [f"{layer}.0.{projection}" for projection in PROJECTIONS]
            stored = [layer + name.removeprefix(module.name) for name in module.first_expert]
            for probes in (canonical, () if self.engine == SGLANG else stored):
                found = list(filter(None, map(self.skips, probes)))
                if found and (any_one or len(found) == len(probes)):
                    return found[0]
        return None
