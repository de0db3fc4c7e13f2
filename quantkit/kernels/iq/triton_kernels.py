"""The codebook search and the decoder on a GPU. A tile is [groups, 8], and what groups share is repeated for each.

With y = x / step, an entry g costs Σ w·y² + Σ (−2·w·y)·g + Σ w·g². The last two sums are one matmul with an inner size
of 16, in which every g and g² is exact in float16. Indices past the last group are clamped to it.
"""

import triton
import triton.language as tl

from quantkit.kernels.ggml import search_settings
from quantkit.kernels.ggml.triton_blocks import INFINITY, gather, nearest_integer, pack_field, reciprocal, to_half
from quantkit.kernels.iq import block_types
from quantkit.kernels.triton_numbers import widen

_SHIFT = tl.constexpr(block_types.SHIFT)
_HEADROOM = tl.constexpr(block_types.HEADROOM)
_IMPORTANCE_FLOOR = tl.constexpr(search_settings.IMPORTANCE_FLOOR)
_SMALLEST_HALF = tl.constexpr(search_settings.SMALLEST_HALF)
# These keep w and 2·w·y in float16's normal range.
_LARGEST_W, _SMALLEST_W, _LARGEST_Y = tl.constexpr(16.0), tl.constexpr(2.0**-14), tl.constexpr(2000.0)


@triton.jit
def _across(values: tl.tensor, SIZE: tl.constexpr, IS_MAXIMUM: tl.constexpr = False) -> tl.tensor:
    """Given a number for each group, return for each the sum or the maximum over its run of SIZE weights."""
    if SIZE > 8:
        runs = tl.reshape(values, (values.numel * 8 // SIZE, SIZE // 8))
        combined = tl.max(runs, 1) if IS_MAXIMUM else tl.sum(runs, 1)
        values = tl.reshape(tl.broadcast_to(combined[:, None], runs.shape), (values.numel,))
    return values


@triton.jit
def _signs_of(x: tl.tensor, w: tl.tensor, SIGN_BITS: tl.constexpr) -> tl.tensor:
    """Stage 2: return 1 for each weight that is stored as negative."""
    negative = (x < 0).to(tl.int32)
    if SIGN_BITS == 7:
        j = tl.arange(0, 8)[None, :]
        is_cheapest = j == (tl.min((w * tl.abs(x)).to(tl.int32, bitcast=True) & -8 | j, 1) & 7)[:, None]
        negative ^= tl.where(is_cheapest, tl.sum(negative, 1)[:, None] & 1, 0)
    return negative


@triton.jit
def _features(
    x: tl.tensor, w: tl.tensor, half_w: tl.tensor, s: tl.tensor, SHIFT_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the matmul's left side, each weight's w·y², and each group's shift, which is chosen as on a CPU."""
    y, shift = x * (1.0 / (2.0 * s + 1.0))[:, None], tl.zeros_like(s)
    if SHIFT_SIZE > 0:
        up, down = y - _SHIFT - nearest_integer(y - _SHIFT, -1, 1), y + _SHIFT - nearest_integer(y + _SHIFT, -1, 1)
        shift = tl.where(_across(tl.sum((up * up - down * down) * w, 1), SHIFT_SIZE) > 0, -_SHIFT, _SHIFT)
        y -= shift[:, None]
    linear = to_half(-2.0 * half_w * tl.minimum(tl.maximum(y, -_LARGEST_Y), _LARGEST_Y))
    features = tl.reshape(tl.join(linear, half_w), (s.numel, 16)).to(tl.float16)
    return features, linear * linear * (0.25 / half_w), shift  # from the rounded numbers, so that their errors cancel


@triton.jit
def _least_sum(features: tl.tensor, table: tl.tensor, ENTRIES: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    table += tl.arange(0, 16)[:, None] + 16 * tl.arange(0, CHUNK)[None, :]
    least = tl.full((features.shape[0], CHUNK), INFINITY, tl.float32)
    for start in range(0, ENTRIES, CHUNK):
        least = tl.minimum(least, tl.dot(features, tl.load(table + 16 * start)))
    return tl.min(least, 1)


@triton.jit
def _nearest(
    features: tl.tensor, squares: tl.tensor, table: tl.tensor, ENTRIES: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """Return the index of the entry of least cost. The chunk's start replaces the last bits of each cost."""
    column = tl.arange(0, CHUNK)[None, :]
    table += tl.arange(0, 16)[:, None] + 16 * column
    least = tl.full((features.shape[0], CHUNK), 0x7F800000, tl.int32)
    for start in range(0, ENTRIES, CHUNK):
        cost = tl.dot(features, tl.load(table + 16 * start)) + squares[:, None]
        least = tl.minimum(least, cost.to(tl.int32, bitcast=True) & -ENTRIES | start)
    return tl.min(least | column, 1) & (ENTRIES - 1)


@triton.jit
def _entry_values(entries: tl.tensor, first: tl.tensor, second: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    j = tl.arange(0, 8)[None, :]
    return tl.load(entries + tl.where(j < SIZE, first[:, None], second[:, None]) * SIZE + j % SIZE)


@triton.jit(do_not_specialize=["given_d", "groups", "row_groups", "window"])
def search(
    values: tl.tensor,
    importance: tl.tensor,
    given_d: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    groups: tl.tensor,
    row_groups: tl.tensor,
    window: tl.tensor,
    factor: tl.tensor,
    emphasis: tl.tensor,
    gain: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fill the int16 `records` of TILE groups, in blocks of SIZE weights.

    With `given_d`, `out` gets the rounded values. Otherwise it gets the tile's sums of squared errors and values.
    """
    unclamped = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    group, j, is_real = tl.minimum(unclamped, groups - 1), tl.arange(0, 8)[None, :], unclamped < groups
    original = widen(tl.load(values + group[:, None] * 8 + j), False)
    w = tl.load(importance + (group % row_groups)[:, None] * 8 + j)
    squares = _across(tl.sum(original * original, 1), SIZE)
    w = tl.maximum(w * reciprocal(_across(tl.max(w, 1), SIZE, True))[:, None], _IMPORTANCE_FLOOR)
    w *= original * original * (reciprocal(squares) * (emphasis * SIZE))[:, None] + 1.0

    peak = _across(tl.max(tl.abs(original), 1), SIZE, True)  # stage 1
    power = original * reciprocal(peak)[:, None]
    power *= power
    power *= power
    mean = _across(tl.sum(power * power * w, 1), KIND.sub_size) / _across(tl.sum(w, 1), KIND.sub_size)
    step = tl.sqrt(tl.sqrt(tl.sqrt(mean))) * peak * factor
    if given_d is None:
        d = _across(step, SIZE, True) * (_HEADROOM / KIND.unit / (2 * KIND.scale_high + 1))
        d = to_half(tl.maximum(d, _SMALLEST_HALF))
    else:
        d = tl.load(given_d + group // (SIZE // 8)).to(tl.float32)
    inverse = reciprocal(d * KIND.unit)
    x = original * inverse[:, None]
    if KIND.sign_bits > 0:
        negative = _signs_of(x, w, KIND.sign_bits)
        x = tl.where(negative > 0, -x, x)

    heaviest = tl.max(w, 1)  # stage 3
    half_w = to_half(tl.maximum(w * (1.0 / heaviest)[:, None] * _LARGEST_W, _SMALLEST_W))
    span = tl.maximum(window, 1).to(tl.float32)
    lowest = tl.minimum(nearest_integer((step * inverse - span) * 0.5, 0, KIND.scale_high) + span, KIND.scale_high + 1)
    lowest -= span
    best_s, best = lowest, tl.full((TILE,), INFINITY, tl.float32)
    for trial in range(window):
        s = lowest + trial
        features, wyy, _ = _features(x, w, half_w, s, KIND.shift_size)
        cost = tl.sum(wyy, 1)
        for part in tl.static_range(8 // KIND.entry_size):
            cost += _least_sum(features, table + part * 16 * ENTRIES, ENTRIES, CHUNK)
        cost = _across(cost * heaviest, KIND.sub_size) * (2.0 * s + 1.0) * (2.0 * s + 1.0)
        best_s, best = tl.where(cost < best, s, best_s), tl.minimum(cost, best)
    features, wyy, shift = _features(x, w, half_w, best_s, KIND.shift_size)
    first = _nearest(features, tl.sum(tl.where(j < KIND.entry_size, wyy, 0.0), 1), table, ENTRIES, CHUNK)
    second = first
    if KIND.entry_size < 8:
        second = _nearest(features, tl.sum(tl.where(j < 4, 0.0, wyy), 1), table + 16 * ENTRIES, ENTRIES, CHUNK)
    q = (_entry_values(entries, first, second, KIND.entry_size) + shift[:, None]) * (2.0 * best_s + 1.0)[:, None]

    if given_d is None:  # stage 4
        xq = _across(tl.sum(w * x * q, 1), SIZE)
        fit = xq / _across(tl.sum(w * q * q, 1), SIZE)
        error = 1.0 - fit * xq * reciprocal(_across(tl.sum(w * x * x, 1), SIZE))
        d = to_half(d * fit * (1.0 + gain * error) + squares * 0.0)
    rounded = q * (d * KIND.unit)[:, None]
    if KIND.sign_bits > 0:
        signs, rounded = tl.sum(negative << j, 1), tl.where(negative > 0, -rounded, rounded)
    else:
        signs = (shift < 0).to(tl.int32)
    records += 4 * group
    tl.store(records, first.to(tl.int16), is_real)
    tl.store(records + 1, second.to(tl.int16), is_real)
    tl.store(records + 2, (signs | best_s.to(tl.int32) << 8).to(tl.int16), is_real)
    tl.store((records + 3).to(tl.pointer_type(tl.float16)), d.to(tl.float16), is_real)
    if given_d is None:
        errors = tl.sum((rounded - original) * (rounded - original), 1)
        tl.store(out + 2 * tl.program_id(0), tl.sum(tl.where(is_real, errors, 0.0), 0))
        tl.store(out + 2 * tl.program_id(0) + 1, tl.sum(tl.where(is_real, tl.sum(original * original, 1), 0.0), 0))
    else:
        tl.store(out + group[:, None] * 8 + j, rounded, is_real[:, None])


@triton.jit(do_not_specialize=["blocks"])
def pack(
    records: tl.tensor, table: tl.tensor, out: tl.tensor, blocks: tl.tensor, FIELD: tl.constexpr, TILE: tl.constexpr
) -> None:
    pack_field(records, table, out, blocks, 256, FIELD.nbytes, FIELD, TILE)


@triton.jit
def _word(start: tl.tensor, table: tl.tensor, item: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return gather(start, table, item, 0, DEPTH) | gather(start, table, item + 1, 0, DEPTH) << 8


@triton.jit(do_not_specialize=["groups", "stored"])
def decode(
    stored: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    FIELD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    group = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), groups - 1)
    start, record, j = stored + group // 32 * FIELD.nbytes, (group % 32 * 8).to(tl.int32), tl.arange(0, 8)[None, :]
    first = _word(start, table, record, FIELD.depth)
    second = first if KIND.entry_size == 8 else _word(start, table, record + 2, FIELD.depth)
    s = gather(start, table, (record & -KIND.sub_size) + 5, 0, FIELD.depth)
    d = _word(start, table, record * 0 + 6, FIELD.depth).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    step, values = d * ((2 * s + 1) * KIND.unit), _entry_values(entries, first, second, KIND.entry_size)
    if KIND.sign_bits > 0:
        signs = gather(start, table, record + 4, 0, FIELD.depth)
        if KIND.sign_bits == 7:
            signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7  # the parities of the 16 nibbles
        values = tl.where(signs[:, None] >> j & 1 > 0, -values, values)
    else:
        is_down = gather(start, table, (record & -KIND.shift_size) + 4, 0, FIELD.depth) > 0
        values += tl.where(is_down, -_SHIFT, _SHIFT)[:, None]
    tl.store(out + group[:, None] * 8 + j, step[:, None] * values)
