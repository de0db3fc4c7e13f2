"""The Triton kernels. Each program takes BLOCK_M rows of a contiguous matrix, and BLOCK_N of its columns."""

import triton
import triton.language as tl

from quantkit.kernels.triton_numbers import narrow, subtract, widen


@triton.jit
def _tile(
    rows: tl.tensor, COLUMNS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's rows [BLOCK_M, 1], its columns [1, BLOCK_N], and which elements exist."""
    across: tl.constexpr = (COLUMNS + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return row, column, (row < rows) & (column < COLUMNS)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointers, mask, other=0), False)


@triton.jit
def _rounded(value: tl.tensor, out: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Round float32 to the precision of `out`."""
    return widen(_narrowed(value, out, NATIVE), NATIVE)


@triton.jit
def _narrowed(value: tl.tensor, out: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    if not NATIVE:  # rounding a GPU's NaN, whose bits are all set, as an integer would carry into the sign
        value = tl.where(value == value, value, float("nan"))
    return narrow(value, out.dtype.element_ty, NATIVE)


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    out: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row, column, mask = _tile(rows, COLUMNS, BLOCK_M, BLOCK_N)
    x = _load(values + row * COLUMNS + column, mask)
    normalized = _rounded(x * tl.rsqrt(tl.sum(x * x, 1) / COLUMNS + epsilon)[:, None], out, NATIVE)
    result = normalized * _load(weight + column, column < COLUMNS)
    tl.store(out + row * COLUMNS + column, _narrowed(result, out, NATIVE), mask)


@triton.jit(do_not_specialize=["positions", "rows"])
def rotate(
    out: tl.tensor,
    values: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """A row is one head of one token, and has two halves of COLUMNS."""
    row, column, mask = _tile(rows, COLUMNS, BLOCK_M, BLOCK_N)
    place, angle = row * 2 * COLUMNS + column, row.to(tl.int32) // heads % positions * 2 * COLUMNS + column
    first, second = _load(values + place, mask), _load(values + place + COLUMNS, mask)
    for half in tl.static_range(2):
        own, other = second if half else first, -first if half else second
        result = _rounded(own * _load(cos + angle + half * COLUMNS, mask), out, NATIVE)
        result = subtract(result, _rounded(other * _load(sin + angle + half * COLUMNS, mask), out, NATIVE), NATIVE)
        tl.store(out + place + half * COLUMNS, _narrowed(result, out, NATIVE), mask)


@triton.jit(do_not_specialize=["rows"])
def swiglu(
    out: tl.tensor,
    gate_up: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row, column, mask = _tile(rows, COLUMNS, BLOCK_M, BLOCK_N)
    gates = gate_up + row * 2 * COLUMNS + column
    gate, up = _load(gates, mask), _load(gates + COLUMNS, mask)
    result = _rounded(gate * tl.sigmoid(gate), out, NATIVE) * up
    tl.store(out + row * COLUMNS + column, _narrowed(result, out, NATIVE), mask)


@triton.jit(do_not_specialize=["rows"])
def sum_experts(
    out: tl.tensor,
    outputs: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    row, column, mask = _tile(rows, COLUMNS, BLOCK_M, BLOCK_N)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = tl.load(slots + row * TOP_K + choice, row < rows, other=0)
        sums += _load(outputs + slot * COLUMNS + column, mask) * _load(weights + row * TOP_K + choice, row < rows)
    tl.store(out + row * COLUMNS + column, _narrowed(sums, out, NATIVE), mask)
