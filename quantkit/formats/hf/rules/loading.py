"""Find shapes and layouts that an engine's loader or kernels reject, with or without tensor parallelism."""

import re
from collections.abc import Iterator
from math import gcd

from quantkit.architectures.config import integer
from quantkit.architectures.fusion import MLA_PAIR, expert_layer, fused_groups, is_later_expert
from quantkit.architectures.parallel import Split, heads_divide, splits, tensor_parallel_sizes
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.registry import quirks_of
from quantkit.architectures.roles import is_matrix
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.engines import SERVERS, SGLANG, TRANSFORMERS, VLLM, Scope, engine_names
from quantkit.core.errors import Finding
from quantkit.encodings.scaled import INT8, Scaled
from quantkit.formats.hf import sglang
from quantkit.formats.hf.blocks import find_unsupported
from quantkit.formats.hf.rules.dialect import Dialect, engine_findings, use_instead
from quantkit.formats.hf.rules.stacks import check_stacks
from quantkit.io.source import Source
from quantkit.kernels.operand import Block

_INT8_MULTIPLES = 8, 16  # rows and columns per rank that SGLang's only INT8 kernel needs
_FINEST_BLOCK = 32
_VLLM_BLOCK = Block(128, 128)  # for any other, vLLM picks Marlin, which then treats the scales as per-channel
_SHARED_EXPERT = re.compile(r"\.shared_experts?\.")
_USE_VALID_SIZE = "Serve it at one of those sizes"
_SKIP_REMEDY = "Convert with --skip {}, which leaves it unquantized."


def check_loading(source: Source, checkpoint: Checkpoint, scope: Scope, dialect: Dialect | None) -> Iterator[Finding]:
    """Check that the engines can load each module. Without a `dialect`, apply only the rules for any folder."""
    matrices = [each for name, each in checkpoint.weights.items() if not is_later_expert(name) and is_matrix(each)]
    stack_faults = list(check_stacks(source, checkpoint, matrices, scope, dialect))
    yield from stack_faults
    refused = {(engine, each.subject) for each in stack_faults for engine in each.engines}
    if dialect:
        scaled = {w.module: (w, w.encoding.block) for w in matrices if isinstance(w.encoding, Scaled)}
        fused = {module for group in fused_groups(scaled) for module in group.modules}
        for module, (weight, block) in scaled.items():
            yield from _check_module(checkpoint, weight, block, module in fused, scope)
        for weight in (each for each in matrices if each.encoding.quantized):
            engines = (engine for engine in scope.engines if (engine, expert_layer(weight.name)) not in refused)
            yield from (finding for engine in engines for finding in dialect.obstacles(engine, weight))
        yield from _check_fused(scaled, scope, dialect)
        if scope.among(TRANSFORMERS) and not scope.planned and checkpoint.is_quantized:
            yield from check_split_weights(checkpoint)
        if sglang.folds_shared_expert(checkpoint.config, dialect.probes_first_expert):
            yield from _check_shared_experts(matrices, scope)
    if scope.tp:
        yield from _check_tensor_parallel(checkpoint, matrices, scope, bool(dialect and dialect.refines_expert_blocks))


def check_split_weights(checkpoint: Checkpoint) -> list[Finding]:
    if not ((comparison := compare_with_transformers(checkpoint)) and comparison.split_at_load):
        return []
    name = comparison.split_at_load[0]
    message = f"{name} is split as it loads, which fails in a quantized model."
    return engine_findings([TRANSFORMERS], "module-unsupported", name, message, use_instead(TRANSFORMERS, "bf16"))


def _check_shared_experts(matrices: list[Weight], scope: Scope) -> Iterator[Finding]:
    by_module = {weight.module: weight for weight in matrices}
    for module, shared in by_module.items():
        routed = by_module.get(_SHARED_EXPERT.sub(".experts.0.", module), shared)
        if routed.shape == shared.shape and routed.encoding.quantized != shared.encoding.quantized:
            message = f"{module} is misread: it loads as one of the routed experts, which have another scheme."
            remedy = "Serve it with `--disable-shared-experts-fusion`, or quantize both or neither."
            yield from engine_findings(scope.among(SGLANG), "experts-unsupported", module, message, remedy)


def _check_module(checkpoint: Checkpoint, weight: Weight, block: Block, fused: bool, scope: Scope) -> Iterator[Finding]:
    module, (rows, columns) = weight.module, weight.matrix_shape
    leaf, quirks = module.rpartition(".")[2], quirks_of(checkpoint.config)

    def report(engines: tuple[str, ...], code: str, message: str) -> list[Finding]:
        return engine_findings(scope.among(*engines), code, module, message, _SKIP_REMEDY.format(leaf))

    if block.columns and columns % block.columns and len(weight.shape) == 2:
        message = f"the {columns} inputs of {module} must be a multiple of {block.columns}."
        yield from report(SERVERS, "ragged-blocks", message)
    if block.columns and block.rows != 1 and block != _VLLM_BLOCK and not expert_layer(module):
        message = f"the default kernel fails on blocks of {block.rows}x{block.columns}, as in {module}."
        other = (*quirks.quantized_stacks, "ct-fp8")[0]
        remedy = f"{use_instead(VLLM, other)} Or serve this one with `--linear-backend triton`."
        yield from engine_findings(scope.among(VLLM), "module-unsupported", module, message, remedy)
    assert isinstance(weight.encoding, Scaled)
    if weight.encoding.codes == INT8 and (rows % _INT8_MULTIPLES[0] or columns % _INT8_MULTIPLES[1]):
        yield from report((SGLANG,), "unaligned", f"INT8 needs multiples of 8x16, and {module} is {rows}x{columns}.")
    if quirks.conv1d:
        message = f"{module} is transposed at load, but its scales are not."
        yield from report(scope.engines, "module-unsupported", message)
    if found := find_unsupported(quirks, block, weight, fused):
        yield from report((found.engine,), "module-unsupported", f"{module} does not load: the engine {found.clause}.")


def _check_fused(scaled: dict[str, tuple[Weight, Block]], scope: Scope, dialect: Dialect) -> Iterator[Finding]:
    for group in fused_groups(scaled):
        is_mla = group.modules[0].endswith(MLA_PAIR[0])
        for module in group.modules:
            weight, block = scaled[module]
            rows, remedy = weight.shape[0], _SKIP_REMEDY.format(module.rpartition(".")[2])
            if block.columns and rows % (block.rows or 1):
                engines = SERVERS if module != group.modules[-1] else () if is_mla else dialect.strict_fusion
                message = f"{module} is fused with others, so its {rows} rows must be a multiple of {block.rows}."
                yield from engine_findings(scope.among(*engines), "ragged-blocks", module, message, remedy)


def _check_tensor_parallel(
    checkpoint: Checkpoint, matrices: list[Weight], scope: Scope, refines: bool
) -> Iterator[Finding]:
    size, config = scope.tp or 1, checkpoint.config
    engines = engine_names(scope.among(*SERVERS))
    found = [split for weight in matrices for split in splits([weight], config, _shard_multiples(weight, scope))]
    sizes = f"The tensor-parallel sizes that divide are {', '.join(map(str, tensor_parallel_sizes(found, config)))}."
    if not heads_divide(config, size):
        message = f"{engines} cannot divide the attention heads at --tp {size}. {sizes}"
        yield Finding("tensor-parallel", "num_attention_heads", message, f"{_USE_VALID_SIZE}.", repairable=True)
    for split in (split for split in found if not split.fits(size)):
        unit = f" in multiples of {split.multiple}" if split.multiple > 1 else " evenly"
        message = f"{engines} cannot split {split.module} (size {split.length}){unit} at --tp {size}. {sizes}"
        remedy = _USE_VALID_SIZE + (", or convert with smaller blocks." if split.multiple > 32 else ".")
        finding = Finding("tensor-parallel", split.module, message, remedy, repairable=True)
        if expert_layer(split.module):
            finding = finding._replace(remedy=f"{remedy} With expert parallelism, experts are not split.")
            if refines and _fits_finer_blocks(split, size, integer(config, "hidden_size") or 0):
                message = f"At --tp {size}, {split.module} loads only in finer blocks, on fewer kernels. {sizes}"
                finding = finding._replace(message=message, severity="warning")
        yield finding


def _shard_multiples(weight: Weight, scope: Scope) -> tuple[int, int]:
    if not isinstance(encoding := weight.encoding, Scaled):
        return encoding.multiples
    if encoding.codes == INT8 and SGLANG in scope.engines:
        return _INT8_MULTIPLES
    return (encoding.block.rows or 1, encoding.block.columns) if encoding.block.columns else (1, 1)


def _fits_finer_blocks(split: Split, size: int, hidden: int) -> bool:
    return split.length % size == 0 and gcd(split.multiple, split.length // size, hidden) >= _FINEST_BLOCK
