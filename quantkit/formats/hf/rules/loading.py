"""Shapes and layouts that an engine's loader or kernels cannot take, on one GPU or split over several."""

from collections.abc import Iterator
from math import gcd

from quantkit.architectures.config import integer
from quantkit.architectures.family import family_of
from quantkit.architectures.fusion import MLA_PAIR, expert_layer, fused_groups, is_later_expert
from quantkit.architectures.parallel import Split, heads_divide, splits, tensor_parallel_sizes
from quantkit.architectures.roles import is_matrix
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, Scope, spell
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import INT8, Scaled
from quantkit.formats.hf.blocks import find_unsupported
from quantkit.formats.hf.rules.dialect import Dialect, concerning
from quantkit.kernels.operand import Block

_INT8_MULTIPLES = 8, 16  # of a rank's rows and columns, for SGLang, which has no other kernel to fall back on
_FINEST_BLOCK = 32
_UNQUANTIZED = "Convert with --skip {}, which leaves it unquantized."


def check_loading(checkpoint: Checkpoint, scope: Scope, dialect: Dialect | None) -> Iterator[Finding]:
    """Without a `dialect`, only the rules that hold for any folder."""
    matrices = _one_expert_per_layer(checkpoint)
    yield from _experts(checkpoint, matrices, scope, dialect)
    if dialect:
        scaled = {w.module: (w, w.encoding.block) for w in matrices if isinstance(w.encoding, Scaled)}
        fused = {module for group in fused_groups(scaled) for module in group.modules}
        for module, (weight, block) in scaled.items():
            yield from _module(checkpoint, weight, block, module in fused, scope)
        for weight in (each for each in matrices if each.encoding.quantized):
            yield from (finding for engine in scope.engines for finding in dialect.obstacles(engine, weight))
        yield from _fused(scaled, scope, dialect)
    if scope.tp:
        yield from _parallel(checkpoint, matrices, scope, bool(dialect and dialect.refines_expert_blocks))


def _one_expert_per_layer(checkpoint: Checkpoint) -> list[Weight]:
    names = (name for name in checkpoint.weights if not is_later_expert(name))
    return [weight for weight in map(checkpoint.weights.__getitem__, names) if is_matrix(weight)]


def _experts(
    checkpoint: Checkpoint, matrices: list[Weight], scope: Scope, dialect: Dialect | None
) -> Iterator[Finding]:
    wants_stacks = family_of(checkpoint.config).stacks and not (dialect and dialect.splits_experts)
    for layer, weight in {expert_layer(weight.name): weight for weight in matrices}.items():
        if layer and len(weight.shape) == 2 and wants_stacks:
            message = f"{layer} is left uninitialized: this model's experts load only stacked."
            remedy = "Convert to bf16, which stacks them, and quantize that with --skip experts."
            yield from concerning(scope.among(TRANSFORMERS), "experts-unsupported", layer, message, remedy)
        elif layer and len(weight.shape) == 3 and isinstance(weight.encoding, Scaled):
            message = f"the scales of the stacked experts in {layer} are dropped."
            remedy = dialect.repair if dialect else ""
            yield from concerning(scope.among(TRANSFORMERS), "experts-unsupported", layer, message, remedy)


def _module(checkpoint: Checkpoint, weight: Weight, block: Block, fused: bool, scope: Scope) -> Iterator[Finding]:
    module, (rows, columns) = weight.module, weight.matrix_shape
    leaf, family = module.rpartition(".")[2], family_of(checkpoint.config)

    def unfit(engines: tuple[str, ...], code: str, message: str) -> list[Finding]:
        return concerning(scope.among(*engines), code, module, message, _UNQUANTIZED.format(leaf))

    if block.columns and columns % block.columns and len(weight.shape) == 2:
        yield from unfit(
            SERVERS, "ragged-blocks", f"the {columns} inputs of {module} must be a multiple of {block.columns}."
        )
    assert isinstance(weight.encoding, Scaled)
    if weight.encoding.codes == INT8 and (rows % _INT8_MULTIPLES[0] or columns % _INT8_MULTIPLES[1]):
        yield from unfit((SGLANG,), "unaligned", f"INT8 needs multiples of 8x16, and {module} is {rows}x{columns}.")
    if family.conv1d:
        yield from unfit(
            scope.engines, "module-unsupported", f"{module} is transposed at load, but its scales are not."
        )
    if found := find_unsupported(family, block, weight, fused):
        yield from unfit((found.engine,), "module-unsupported", f"{module} does not load: the engine {found.clause}.")


def _fused(scaled: dict[str, tuple[Weight, Block]], scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    for group in fused_groups(scaled):
        is_mla = group.modules[0].endswith(MLA_PAIR[0])
        for module in group.modules:
            weight, block = scaled[module]
            remedy = _UNQUANTIZED.format(module.rpartition(".")[2])
            if block.columns and weight.shape[0] % (block.rows or 1):
                engines = SERVERS if module != group.modules[-1] else () if is_mla else dialect.strict_fusion
                message = (
                    f"{module} is fused with others, so its {weight.shape[0]} rows must be a multiple of {block.rows}."
                )
                yield from concerning(scope.among(*engines), "ragged-blocks", module, message, remedy)


def _parallel(checkpoint: Checkpoint, matrices: list[Weight], scope: Scope, refines: bool) -> Iterator[Finding]:
    size, config = scope.tp or 1, checkpoint.config
    engines = spell(scope.among(*SERVERS))
    found = [split for weight in matrices for split in splits([weight], config, _multiples(weight, scope))]
    sizes = f"The tensor-parallel sizes that divide are {', '.join(map(str, tensor_parallel_sizes(found, config)))}."
    if not heads_divide(config, size):
        message = f"{engines} cannot share out the attention heads at --tp {size}. {sizes}"
        yield Finding("tensor-parallel", "num_attention_heads", message, "Serve it at one of those.", repairable=True)
    for split in (split for split in found if not split.fits(size)):
        unit = f" in multiples of {split.multiple}" if split.multiple > 1 else " evenly"
        message = f"{engines} cannot cut the {split.length} of {split.module}{unit} at --tp {size}. {sizes}"
        remedy = "Serve it at one of those" + (", or convert with smaller blocks." if split.multiple > 32 else ".")
        finding = Finding("tensor-parallel", split.module, message, remedy, repairable=True)
        if expert_layer(split.module):
            finding = finding._replace(remedy=f"{remedy} With expert parallelism, experts are not cut.")
            if refines and _refinable(split, size, integer(config, "hidden_size") or 0):
                message = f"At --tp {size}, {split.module} loads only in finer blocks, on fewer kernels. {sizes}"
                finding = finding._replace(message=message, severity="warning")
        yield finding


def _multiples(weight: Weight, scope: Scope) -> tuple[int, int]:
    if not isinstance(encoding := weight.encoding, Scaled):
        return encoding.multiples
    if encoding.codes == INT8 and SGLANG in scope.engines:
        return _INT8_MULTIPLES
    return (encoding.block.rows or 1, encoding.block.columns) if encoding.block.columns else (1, 1)


def _refinable(split: Split, size: int, hidden: int) -> bool:
    return split.length % size == 0 and gcd(split.multiple, split.length // size, hidden) >= _FINEST_BLOCK
