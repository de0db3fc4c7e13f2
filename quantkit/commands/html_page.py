"""Render a report as one self-contained HTML page with no scripts. The terminal shares the first few helpers."""

import html
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from quantkit.core.errors import OutputError, UsageError
from quantkit.core.names import natural_key, printable, without_indices
from quantkit.core.sizes import format_count, format_size
from quantkit.executor.output.disk import write_whole
from quantkit.io.files import File, as_path, nearest_existing

_LAYER = re.compile(r"(?P<stack>.+?)\.(?P<index>\d+)\.(?P<module>.+)")
_MAX_WORST_TENSORS = 10
_SHADES = 8  # the classes s0 to s7 in html_page.css

Facts = list[tuple[str, str]]
"""The summary of a report, as (label, value) rows."""
Cells = dict[tuple[int, str], tuple[float, str]]
"""A heat map: (layer, module) to the largest error in that module, and the name of the tensor that has it."""


def device_label(device: str, name: str | None) -> str:
    return device if device == "cpu" else f"{device} ({name})"


def size_cells(tensors: int, parameters: int, nbytes: int) -> tuple[str, str, str]:
    return f"{tensors:,}", format_count(parameters), format_size(nbytes)


def with_header(rows: Sequence[Mapping[str, str]]) -> list[list[str]]:
    """Turn rows of cells by heading into a table whose first row has the headings."""
    header = list(dict.fromkeys(heading for row in rows for heading in row))
    return [header, *([row.get(heading, "") for heading in header] for row in rows)]


def check_path(file: File | None, flag: str = "--html", suffixes: Sequence[str] = (".html", ".htm")) -> Path | None:
    """Refuse a path that cannot be written, before the command does any work."""
    if file is None:
        return None
    path = as_path(file, flag)
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{flag} takes the name of a file that ends in {suffixes[0]}, not {str(file)!r}.")
    folder = nearest_existing(path.parent)
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise OutputError(f"Cannot write {path}. Give another path for {flag}.")
    return path


def write(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path.resolve(), content.encode())
    except OSError as error:
        raise OutputError(f"The work is done, but {path} cannot be written: {error.strerror}.") from None


def _escape(text: str) -> str:
    return html.escape(printable(text))


def render(title: str, *sections: str) -> str:
    style = files("quantkit.commands").joinpath("html_page.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_escape(title)}</title><style>\n{style}</style></head>\n"
        f"<body><h1>{_escape(title)}</h1><main>\n{''.join(sections)}</main></body></html>\n"
    )


def _section(title: str, body: str, wide: bool = False) -> str:
    return f"<section{' class=wide' if wide else ''}><h2>{_escape(title)}</h2>{body}</section>\n"


def facts_section(title: str, facts: Facts) -> str:
    return _section(title, f"<dl>{''.join(f'<dt>{_escape(k)}</dt><dd>{_escape(v)}</dd>' for k, v in facts)}</dl>")


def sizes_section(sizes: Sequence[tuple[str, int]]) -> str:
    largest = max(1, *(size for _, size in sizes))
    bars = (
        f'<p>{_escape(label)}: {format_size(size)}</p><div class="bar" style="width:{size / largest:.1%}"></div>'
        for label, size in sizes
    )
    return _section("Size", "".join(bars))


def table_section(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int, wide: bool = False
) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        kinds = ["text"] * text_columns + ["number"] * (len(row) - text_columns)
        return f"<tr>{''.join(f'<{tag} class={k}>{_escape(c)}</{tag}>' for k, c in zip(kinds, row, strict=True))}</tr>"

    return _section(title, f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>", wide)


def notes_section(notes: Sequence[str]) -> str:
    return _section("Notes", f"<ul>{''.join(f'<li>{_escape(note)}</li>' for note in notes)}</ul>") if notes else ""


def error_sections(errors: Mapping[str, float]) -> Iterator[str]:
    """Yield a heat map for each stack of layers, such as `model.layers`, then a table of the worst tensors."""
    worst = sorted(((error, name) for name, error in errors.items() if error), reverse=True)
    stacks: dict[str, Cells] = defaultdict(dict)
    for error, name in worst:
        if match := _LAYER.fullmatch(name):
            module = without_indices(match["module"]).removesuffix(".weight")
            stacks[match["stack"]].setdefault((int(match["index"]), module), (error, name))
    for stack in sorted(stacks, key=natural_key):
        yield _section(f"Relative error in {stack}, %", _heat_map(stacks[stack]), wide=True)
    if worst:
        rows = [(name, f"{error:.3%}") for error, name in worst[:_MAX_WORST_TENSORS]]
        yield table_section("Worst tensors", ("tensor", "relative error"), rows, text_columns=1)


def type_sections(types: Mapping[str, str], output: str) -> Iterator[str]:
    """Yield a map of the types for each stack of layers, shaded by their bits, then a table of the other tensors."""
    stacks: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    others = []
    for name, type in types.items():
        if match := _LAYER.fullmatch(name):
            bits = int(found[0]) if (found := re.search(r"\d+", type)) else 0
            cell = f'<td class="s{min(max(8 - bits, 0), _SHADES - 1)}">{_escape(type)}</td>'
            stacks[match["stack"]][int(match["index"]), match["module"].removesuffix(".weight")] = cell
        else:
            others.append((name, type))
    for stack in sorted(stacks, key=natural_key):
        yield _section(f"Types of {stack} in {output}", _layer_table(stacks[stack]), wide=True)
    if others:
        yield table_section(f"Types outside the layers in {output}", ("tensor", "type"), others, text_columns=2)


def _layer_table(cells: Mapping[tuple[int, str], str]) -> str:
    """Arrange <td> elements by (layer, module)."""
    layers, modules = sorted({layer for layer, _ in cells}), sorted({module for _, module in cells})
    header = "".join(f"<th>{_escape(module).replace('.', '.<wbr>')}</th>" for module in modules)
    rows = (f"<tr><th>{n}</th>{''.join(cells.get((n, m), '<td></td>') for m in modules)}</tr>\n" for n in layers)
    return f'<table class="heat"><tr><th>layer</th>{header}</tr>\n{"".join(rows)}</table>'


def _heat_map(cells: Cells) -> str:
    low = min(cells.values())[0]
    high = max(max(cells.values())[0], 1.25 * low)  # so that nearly equal errors get similar shades

    def cell(error: float, name: str) -> str:
        shade = min(int((error - low) / (high - low) * _SHADES), _SHADES - 1)
        return f'<td class="s{shade}" title="{_escape(name)}: {error:.4%}">{100 * error:.3g}</td>'

    ramp = "".join(f'<i class="s{shade}"></i>' for shade in range(_SHADES))
    experts = " A column of experts shows the worst of them." if any("*" in module for _, module in cells) else ""
    return (
        f'<p class="legend">{100 * low:.3g}% {ramp} {100 * high:.3g}%. What did not change is left out.{experts}</p>'
        + _layer_table({place: cell(*found) for place, found in cells.items()})
    )
