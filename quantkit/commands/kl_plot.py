"""Draw KL divergence against file size as an SVG image, with a logarithmic axis for KL."""

from collections.abc import Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

from quantkit.core.sizes import format_size

_WIDTH, _HEIGHT = 640, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 620, 20, 310
_SIZE_TICKS = 5


class Point(NamedTuple):
    label: str
    nbytes: int
    kl: float
    """It must be positive."""


def plot_kl(points: Sequence[Point]) -> str:
    sizes, logs = [point.nbytes for point in points], [log10(point.kl) for point in points]
    margin = max(max(sizes) - min(sizes), max(sizes) / 10) / 10
    least, most = min(sizes) - margin, max(sizes) + margin
    low, high = floor(min(logs)), ceil(max(logs) + 0.1)

    def x(nbytes: float) -> float:
        return _LEFT + (nbytes - least) / (most - least) * (_RIGHT - _LEFT)

    def y(kl: float) -> float:
        return _BOTTOM - (log10(kl) - low) / (high - low) * (_BOTTOM - _TOP)

    def text(across: float, down: float, content: str, anchor: str = "middle") -> str:
        return f'<text x="{across:.1f}" y="{down:.1f}" text-anchor="{anchor}">{escape(content)}</text>'

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>']
    steps = (1, 2, 5) if high - low < 4 else (1,)
    for kl in [step * 10.0**power for power in range(low, high) for step in steps] + [10.0**high]:
        parts.append(f'<path d="M{_LEFT} {y(kl):.1f}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(text(_LEFT - 6, y(kl) + 4, f"{kl:g}", "end"))
    for size in (least + (tick + 0.5) / _SIZE_TICKS * (most - least) for tick in range(_SIZE_TICKS)):
        parts.append(f'<path d="M{x(size):.1f} {_TOP}V{_BOTTOM}" stroke="#ddd"/>')
        parts.append(text(x(size), _BOTTOM + 18, format_size(size)))
    for label, nbytes, kl in points:
        parts.append(f'<circle cx="{x(nbytes):.1f}" cy="{y(kl):.1f}" r="4" fill="#1f6fb2"/>')
        parts.append(text(x(nbytes), y(kl) - 9, label))
    parts.append(text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, "size"))
    parts.append(f'<g transform="rotate(-90)">{text(-(_TOP + _BOTTOM) / 2, 18, "KL divergence (lower is better)")}</g>')
    attributes = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *parts, "</svg>\n"])
