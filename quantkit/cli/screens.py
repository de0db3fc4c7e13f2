"""Reports as text. Results go to standard output; progress, warnings and errors to standard error."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from quantkit.engine.outcome import Progress
from quantkit.names import by_reason, collapse
from quantkit.reports import ConvertReport, FormatReport, InspectReport, Omitted
from quantkit.sizes import format_size

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MOST_NAMES = 6


def _plain(text: str) -> str:
    """Names come from checkpoints, and must not steer the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _say(text: str = "") -> None:
    print(_plain(text))


def _wrap(text: str, first: str = "", rest: str = "  ") -> str:
    width = min(shutil.get_terminal_size().columns, 110)
    return textwrap.fill(
        text,
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _alert(level: str, text: str) -> None:
    sys.stdout.flush()
    line = f"{level}: {text}"
    print(_plain(_wrap(line) if sys.stderr.isatty() else line), file=sys.stderr)


def show_error(message: str) -> None:
    _alert("error", message)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _alert("warning", warning)


def _table(rows: Sequence[Sequence[str]], align: str) -> None:
    """Columns aligned left or right, as `align` says with < and >. Nothing is ever cut short."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(f"{cell:{a}{width}}" for cell, a, width in zip(row, align, widths, strict=True)).rstrip())


def _count(number: int) -> str:
    for unit, step in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= step:
            return f"{number / step:.2f}{unit}"
    return str(number)


def _names(names: Iterable[str], indent: str) -> None:
    lines = collapse(names)
    for line in lines[:_MOST_NAMES]:
        _say(indent + line)
    if len(lines) > _MOST_NAMES:
        _say(f"{indent}and {len(lines) - _MOST_NAMES} more kinds; --json lists all")


def _with_reasons(title: str, items: Sequence[Omitted]) -> None:
    groups = by_reason((item.name, item.reason) for item in items)
    if groups:
        _say(f"\n{title}")
    for reason, names in groups.items():
        _say(_wrap(f"{reason}:", "  "))
        _names(names, "    ")


def show_conversion(report: ConvertReport, dst: str) -> None:
    _say(f"{'Would write' if report.dry_run else 'Wrote'} {dst}: {report.source_format} -> {report.format}\n")
    exact = f" ({report.bytes_out:,} bytes in {len(report.files)} files)"
    facts = [
        ("size", f"{format_size(report.bytes_in)} -> {format_size(report.bytes_out)}{exact}"),
        ("quantized", f"{report.quantized_share:.1%} of {_count(report.parameters)} parameters"),
    ]
    if report.relative_error is not None:
        facts.append(("time", f"{report.seconds:.1f} s, {format_size(report.bytes_in / report.seconds)}/s"))
        where = report.device if report.device == "cpu" else f"{report.device} ({report.device_name})"
        facts.append(("device", f"{where}, {report.kernels} kernels"))
        facts.append(
            (
                "error",
                f"{report.relative_error:.3%} of the encoded weights" if report.relative_error else "none",
            )
        )
    if report.relative_error:
        worst = max(report.tensor_errors, key=report.tensor_errors.__getitem__)
        facts.append(("worst", f"{report.tensor_errors[worst]:.3%} in {worst}"))
    _table(facts, "<<")
    _say()
    rows = [
        (
            c.source,
            c.target,
            "copy" if c.copied else "encode",
            f"{c.tensors:,}",
            _count(c.parameters),
            format_size(c.bytes),
        )
        for c in report.changes
    ]
    _table([("from", "to", "by", "tensors", "parameters", "size"), *rows], "<<<>>>")
    _with_reasons("Unquantized", report.kept)
    if report.dry_run:
        _say()
        _table([("file", "bytes"), *((file.name, f"{file.bytes:,}") for file in report.files)], "<>")
    for note in report.notes:
        _say("\n" + _wrap(note, rest=""))


def show_inspection(report: InspectReport) -> None:
    facts = [
        ("format", report.format),
        ("architecture", report.architecture or "unknown"),
        ("parameters", f"{_count(report.parameters)} ({report.parameters:,})"),
        ("size", f"{format_size(report.bytes)}, {report.bits_per_weight:.2f} bits per weight"),
        ("size as bf16", format_size(report.bf16_bytes)),
        ("embeddings", "tied to the head" if report.tied_embeddings else "not tied"),
        ("stop tokens", ", ".join(map(str, report.stop_token_ids)) or "none"),
    ]
    if report.kv_cache_scales:
        facts.append(("KV cache", f"{report.kv_cache_scales} FP8 scales"))
    _table(facts, "<<")
    _say()
    kinds = [(k.kind, k.encoding, f"{k.tensors:,}", _count(k.parameters), format_size(k.bytes)) for k in report.kinds]
    _table([("kind", "encoding", "tensors", "parameters", "size"), *kinds], "<<>>>")
    if report.unquantized:
        _say("\nUnquantized")
        _names(report.unquantized, "  ")
    if report.tensors:
        _say()
        rows = [(t.name, t.encoding, "x".join(map(str, t.shape)) or "scalar") for t in report.tensors]
        _table([("tensor", "encoding", "shape"), *rows], "<<>")


def show_formats(reports: Sequence[FormatReport]) -> None:
    for report in reports:
        _say(f"{', '.join(report.variants)}  ({report.package}{'' if report.writable else ', read only'})")
        _say(_wrap(report.summary, "    ", "    "))
        for option in report.options:
            _say(_wrap(f"-o {option.name}=...  {option.description}", "    ", "        "))


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """A bar with rate and time left, on a terminal only. It appears once there is progress to show."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("converting"),
        progress.BarColumn(bar_width=None),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("", total=None)

    def update(done_bytes: int, total_bytes: int) -> None:
        bar.update(task, completed=done_bytes, total=total_bytes)
        bar.start()

    try:
        yield update
    finally:
        bar.stop()
