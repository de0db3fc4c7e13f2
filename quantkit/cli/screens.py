"""Reports as text. Results go to standard output; progress, warnings and errors to standard error."""

import json
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from pydantic import BaseModel

from quantkit.calibration.report import ImatrixReport
from quantkit.commands.convert.report import ConvertReport, conversion_facts
from quantkit.commands.diff import DiffReport, diff_facts
from quantkit.commands.formats import FormatReport
from quantkit.commands.generate import GenerateReport
from quantkit.commands.inspect import InspectReport
from quantkit.commands.perplexity.report import PerplexityReport, quality_facts
from quantkit.commands.validate import ValidateReport
from quantkit.core.engines import spell
from quantkit.core.names import by_reason, collapse, printable
from quantkit.core.reports import Omitted
from quantkit.core.sizes import format_count, format_size
from quantkit.executor.outcome import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_NAMES = 6
_WORST = 10


def _say(text: str = "") -> None:
    """Lines are ours to break, so a name goes through `printable` before it comes here."""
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


def show_json(report: BaseModel | Sequence[BaseModel]) -> None:
    """In ASCII. Pydantic's own encoder passes terminal controls on, and fails on a name that is not Unicode."""
    text = json.dumps(report, default=lambda model: model.model_dump(mode="json"))
    data = json.loads(text, parse_constant=lambda _: None)  # JSON has no NaN
    print(json.dumps(data, indent=2))


def show_error(message: str) -> None:
    _alert("error", message)


def show_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        _alert("warning", warning)


def _table(rows: Sequence[Sequence[str]], align: str) -> None:
    """Columns aligned left or right, as `align` says with < and >. Nothing is ever cut short."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(f"{cell:{a}{width}}" for cell, a, width in zip(row, align, widths, strict=True)).rstrip())


def _names(names: Iterable[str], indent: str) -> None:
    lines = collapse(names)
    for line in lines[:_MOST_NAMES]:
        _say(indent + printable(line))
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
    _say(
        f"{'Would write' if report.dry_run else 'Wrote'} {printable(dst)}: {report.source_format} -> {report.format}\n"
    )
    _table(conversion_facts(report), "<<")
    if report.check:
        _say()
        show_quality(report.check)
    _say()
    rows = [
        (
            c.source,
            c.target,
            "copy" if c.copied else "encode",
            f"{c.tensors:,}",
            format_count(c.parameters),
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
        ("parameters", f"{format_count(report.parameters)} ({report.parameters:,})"),
        ("size", f"{format_size(report.bytes)}, {report.bits_per_weight:.2f} bits per weight"),
        ("size as bf16", format_size(report.bf16_bytes)),
        ("embeddings", "tied to the head" if report.tied_embeddings else "not tied"),
        ("stop tokens", ", ".join(map(str, report.stop_token_ids)) or "none"),
    ]
    if report.kv_cache_scales:
        facts.append(("KV cache", f"{report.kv_cache_scales} FP8 scales"))
    _table(facts, "<<")
    _say()
    roles = [
        (k.role, k.encoding, f"{k.tensors:,}", format_count(k.parameters), format_size(k.bytes)) for k in report.roles
    ]
    _table([("role", "encoding", "tensors", "parameters", "size"), *roles], "<<>>>")
    if report.unquantized:
        _say("\nUnquantized")
        _names(report.unquantized, "  ")
    if report.tensors:
        _say()
        rows = [(t.name, t.encoding, "x".join(map(str, t.shape)) or "scalar") for t in report.tensors]
        _table([("tensor", "encoding", "shape"), *rows], "<<>")


def show_validation(report: ValidateReport) -> None:
    for finding in report.findings:
        more = f" and {len(finding.others):,} more" if finding.others else ""
        _say(_wrap(f"{finding.severity} {finding.code}: {finding.subject}{more}", rest="    "))
        _say(_wrap(finding.message, "  "))
        _say(_wrap(finding.remedy, "  "))
        _say()
    counts = Counter(finding.severity for finding in report.findings)
    tracker = " and ".join(f"{count} {severity}{'s' * (count > 1)}" for severity, count in counts.items())
    scope = f", for {spell(report.engines)}" if report.engines else ""
    scope += f" at --tp {report.tp}" if report.tp else ""
    read = f" {'Every value was' if report.deep else 'Only headers were'} read." if report.format else ""
    _say(_wrap(f"{'OK' if report.ok else 'FAILED'}: {tracker or 'no findings'}{scope}.{read}", rest=""))
    for note in report.notes:
        _say(_wrap(note, rest=""))


def show_quality(report: PerplexityReport) -> None:
    _table(quality_facts(report), "<<")


def show_generation(report: GenerateReport) -> None:
    print(_CONTROL.sub(lambda match: printable(match[0]), report.text))  # prose needs its line breaks and joiners
    if report.stop_reason == "length":
        _alert("note", f"Stopped after {len(report.token_ids):,} tokens, before the model did. See --max-tokens.")


def show_imatrix(report: ImatrixReport) -> None:
    sample = f"{report.windows:,} windows of {report.context:,} tokens"
    _say(_wrap(f"Wrote {report.file}: {report.entries:,} tensors from {sample}, on {report.device}."))


def show_diff(report: DiffReport, every_tensor: bool) -> None:
    _table(diff_facts(report), "<<")
    changed = [tensor for tensor in report.tensors if tensor.relative_error]
    if shown := report.tensors if every_tensor else changed[:_WORST]:
        _say()
        _table([("error", "tensor"), *((f"{tensor.relative_error:.3%}", tensor.name) for tensor in shown)], "><")
    if len(shown) < len(changed):
        _say(f"and {len(changed) - len(shown):,} more that differ; --tensors lists all")


def show_formats(reports: Sequence[FormatReport]) -> None:
    for report in sorted(reports, key=lambda report: not report.writable):
        origin = report.package + ("" if report.writable else ", read only")
        _say(_wrap(f"{', '.join(report.variants)}  ({origin})", rest=""))
        _say(_wrap(report.summary, "    ", "    "))
        for option in report.options:
            _say(_wrap(f"-o {option.name}=...  {option.description}", "    ", "        "))


@contextmanager
def progress_bar(label: str, in_bytes: bool) -> Iterator[Progress | None]:
    """A bar with the time left, on a terminal only. It appears with the first progress and goes with the last."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    amount = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else [progress.TaskProgressColumn()]
    )
    columns = progress.TextColumn(label), progress.BarColumn(bar_width=None), *amount, progress.TimeRemainingColumn()
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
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
