"""Print reports. Results go to standard output; progress, warnings and errors go to standard error."""

import json
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import typer

from quantkit.calibration.report import ImatrixReport
from quantkit.commands.convert.report import ConvertReport, ReleaseReport, conversion_facts, release_table
from quantkit.commands.convert.run_command import run_command
from quantkit.commands.diff import DiffReport, diff_facts
from quantkit.commands.formats import FormatReport
from quantkit.commands.generate import GenerateReport
from quantkit.commands.html_page import size_cells, with_header
from quantkit.commands.inspect import InspectReport
from quantkit.commands.perplexity.report import (
    ComparisonReport,
    PerplexityReport,
    quality_cells,
    quality_facts,
    text_facts,
)
from quantkit.commands.validate import ValidateReport
from quantkit.core.engines import engine_names
from quantkit.core.errors import QualityError, QuantkitError, UsageError
from quantkit.core.names import by_reason, collapse, printable
from quantkit.core.sizes import format_count, format_size
from quantkit.executor.outcome import Progress

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_NAMES = 6
_MAX_WORST_TENSORS = 10
_Report = TypeVar("_Report")


def show(report: _Report, as_json: bool, show_text: Callable[[_Report], None]) -> None:
    """Print a report, or a list of reports, as JSON or as text. Then print its warnings."""
    (_print_json if as_json else show_text)(report)
    show_warnings(getattr(report, "warnings", ()))


def _print_json(report: object) -> None:
    # Dump ASCII with `json`: pydantic's encoder lets terminal controls through, and fails on non-Unicode names.
    text = json.dumps(report, default=lambda model: model.model_dump(mode="json"))
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))  # NaN and infinity become null


def print_json_error(error: QuantkitError | OSError) -> None:
    """Print a refusal as JSON. After a failed quality gate, its keys are added to those of the report."""
    findings = [each._asdict() for each in getattr(error, "findings", ())]
    code = error.code if isinstance(error, QuantkitError) else "system"
    details = {"code": code, "message": str(error), "findings": findings}
    _print_json({**dict(getattr(error, "report", None) or {}), "ok": False, "error": details})


@contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    """Print an error without a traceback, and exit with 2 for wrong usage or 1 for any other failure."""
    try:
        yield
    except (QuantkitError, OSError) as error:
        report = error.report if isinstance(error, QualityError) else None
        if as_json:
            print_json_error(error)
        elif report:
            _show_failed_check(report)
        show_warnings(report.warnings if report else ())
        _alert("error", str(error))
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None


def _show_failed_check(report: ConvertReport | ReleaseReport | PerplexityReport | ComparisonReport) -> None:
    if isinstance(report, ReleaseReport):
        _print_comparison(release_table(report.outputs))
    elif quality := report.check if isinstance(report, ConvertReport) else report:
        show_quality(quality)


def _print(text: str = "") -> None:
    """Print with control characters escaped. Newlines are kept, so pass any name through `printable` first."""
    print("\n".join(map(printable, text.split("\n"))))


def _wrap(text: str, first: str = "", rest: str = "  ") -> str:
    width = min(shutil.get_terminal_size().columns, 110)
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _alert(level: str, text: str) -> None:
    sys.stdout.flush()
    line = f"{level}: {text}"
    print(_wrap(line) if sys.stderr.isatty() else printable(line), file=sys.stderr)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _alert("warning", warning)


def _print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """Print rows in columns, never truncating a cell. `align` has a "<" (left) or ">" (right) for each column."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _print("  ".join(f"{cell:{a}{width}}" for cell, a, width in zip(row, align, widths, strict=True)).rstrip())


def _print_names(names: Iterable[str], indent: str) -> None:
    lines = collapse(names)
    for line in lines[:_MAX_NAMES]:
        _print(indent + printable(line))
    if len(lines) > _MAX_NAMES:
        _print(f"{indent}and {len(lines) - _MAX_NAMES} more kinds; --json lists all")


def _print_comparison(table: Sequence[Sequence[str]]) -> None:
    _print_table(table, "<<".ljust(len(table[0]), ">"))


def _show_release(report: ReleaseReport) -> None:
    _print_comparison(release_table(report.outputs))
    if check := report.outputs[0].check:
        _print()
        _print_table(text_facts(check), "<<")
    for note in dict.fromkeys(note for each in report.outputs for note in each.notes):
        _print("\n" + _wrap(note, rest=""))


def show_conversion(report: ConvertReport | ReleaseReport, dst: str) -> None:
    verb = "Would write" if report.dry_run else "Wrote"
    if isinstance(report, ReleaseReport):
        timing = "" if report.dry_run else f", in {report.seconds:.1f} s"
        _print(f"{verb} {printable(dst)}: {len(report.outputs)} outputs and a model card{timing}\n")
        _show_release(report)
        _show_run_commands(report.outputs)
        return
    _print(f"{verb} {printable(dst)}: {report.source_format} -> {report.format}\n")
    _print_table(conversion_facts(report), "<<")
    if report.check:
        _print()
        show_quality(report.check)
    _print()
    rows = [
        (c.source, c.target, "copy" if c.copied else "encode", *size_cells(c.tensors, c.parameters, c.bytes))
        for c in report.changes
    ]
    _print_table([("from", "to", "by", "tensors", "parameters", "size"), *rows], "<<<>>>")
    if report.kept:
        _print("\nUnquantized")
    for reason, names in by_reason((each.name, each.reason) for each in report.kept).items():
        _print(_wrap(f"{reason}:", "  "))
        _print_names(names, "    ")
    if report.dry_run:
        _print()
        _print_table([("file", "bytes"), *((file.name, f"{file.bytes:,}") for file in report.files)], "<>")
    for note in report.notes:
        _print("\n" + _wrap(note, rest=""))
    _show_run_commands([report])


def _show_run_commands(outputs: Sequence[ConvertReport]) -> None:
    commands = [command for each in outputs if not each.dry_run and (command := run_command(each, Path.cwd()))]
    if commands:
        _print(f"\nTo run {'it' if len(outputs) == 1 else 'them'}:")
    for command in commands:
        _print(f"  {printable(command)}")


def show_inspection(report: InspectReport) -> None:
    facts = [
        ("format", report.format),
        ("architecture", report.architecture or "unknown"),
        ("parameters", f"{format_count(report.parameters)} ({report.parameters:,})"),
        ("size", f"{format_size(report.bytes)}, {report.bits_per_weight:.2f} bits per weight"),
        ("size as bf16", format_size(report.bf16_bytes)),
        ("embeddings", "tied to the head" if report.tied_embeddings else "not tied"),
        ("stop tokens", ", ".join(map(str, report.stop_token_ids)) or "none"),
    ]
    if report.kv_cache_scales:
        facts.append(("KV cache", f"{report.kv_cache_scales} FP8 scales"))
    _print_table(facts, "<<")
    _print()
    roles = [(r.role, r.encoding, *size_cells(r.tensors, r.parameters, r.bytes)) for r in report.roles]
    _print_table([("role", "encoding", "tensors", "parameters", "size"), *roles], "<<>>>")
    if report.unquantized:
        _print("\nUnquantized")
        _print_names(report.unquantized, "  ")
    if report.tensors:
        _print()
        rows = [(t.name, t.encoding, "x".join(map(str, t.shape)) or "scalar") for t in report.tensors]
        _print_table([("tensor", "encoding", "shape"), *rows], "<<>")


def show_validation(report: ValidateReport) -> None:
    for finding in report.findings:
        more = f" and {len(finding.others):,} more" if finding.others else ""
        _print(_wrap(f"{finding.severity} {finding.code}: {finding.subject}{more}", rest="    "))
        _print(_wrap(finding.message, "  "))
        _print(_wrap(finding.remedy, "  "))
        _print()
    counts = Counter(finding.severity for finding in report.findings)
    summary = " and ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
    scope = f", for {engine_names(report.engines)}" if report.engines else ""
    scope += f" at --tp {report.tp}" if report.tp else ""
    read = f" {'Every value was' if report.deep else 'Only headers were'} read." if report.format else ""
    _print(_wrap(f"{'OK' if report.ok else 'FAILED'}: {summary or 'no findings'}{scope}.{read}", rest=""))
    for note in report.notes:
        _print(_wrap(note, rest=""))


def show_quality(report: PerplexityReport | ComparisonReport) -> None:
    if isinstance(report, PerplexityReport):
        _print_table(quality_facts(report), "<<")
        return
    models, first = report.models, report.models[0]
    rows = [{"model": m.name, "format": m.format, "weights": format_size(m.bytes)} | quality_cells(m) for m in models]
    _print_comparison(with_header(rows))
    _print()
    baseline = (
        [("baseline", f"{first.baseline_perplexity:,.4f} ({first.baseline_format})")] if first.baseline_format else []
    )
    _print_table([*baseline, *text_facts(first)], "<<")


def show_generation(report: GenerateReport) -> None:
    # Escape only control characters, because generated text needs its newlines and zero-width joiners.
    print(_CONTROL_CHARACTERS.sub(lambda match: printable(match[0]), report.text))
    if report.stop_reason == "length":
        _alert("note", f"Stopped after {len(report.token_ids):,} tokens, before any stop token. See --max-tokens.")


def show_imatrix(report: ImatrixReport) -> None:
    sample = f"{report.windows:,} windows of {report.context:,} tokens"
    _print(_wrap(f"Wrote {report.file}: {report.entries:,} tensors from {sample}, on {report.device}."))


def show_diff(report: DiffReport, every_tensor: bool) -> None:
    _print_table(diff_facts(report), "<<")
    changed = [tensor for tensor in report.tensors if tensor.relative_error]
    if shown := report.tensors if every_tensor else changed[:_MAX_WORST_TENSORS]:
        _print()
        _print_table([("error", "tensor"), *((f"{tensor.relative_error:.3%}", tensor.name) for tensor in shown)], "><")
    if len(shown) < len(changed):
        _print(f"and {len(changed) - len(shown):,} more that differ; --tensors lists all")


def show_formats(reports: Sequence[FormatReport]) -> None:
    for report in sorted(reports, key=lambda report: not report.writable):
        origin = report.package + ("" if report.writable else ", read only")
        _print(_wrap(f"{', '.join(report.variants)}  ({origin})", rest=""))
        _print(_wrap(report.summary, "    ", "    "))
        for option in report.options:
            _print(_wrap(f"-o {option.name}=...  {option.description}", "    ", "        "))


@contextmanager
def progress_bar(label: str, in_bytes: bool) -> Iterator[Progress | None]:
    """Yield a callback that draws a bar from its first call to its last, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    amount = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else [progress.TaskProgressColumn()]
    )
    columns = progress.TextColumn(label), progress.BarColumn(bar_width=None), *amount, progress.TimeRemainingColumn()
    # rich estimates the time left from the last 30 seconds by default, and one layer can take longer to calibrate.
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=3600)
    task = bar.add_task("", total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()
        if done == total:
            bar.stop()

    try:
        yield update
    finally:
        bar.stop()
