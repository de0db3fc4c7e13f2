"""A release: several outputs in one folder with a model card, and a journal of those that are published already."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from quantkit.commands.convert.execute import Staged, fingerprint_of
from quantkit.commands.convert.plan import Plan
from quantkit.commands.convert.release_card import CARD_FILES, is_unedited, licence_files, write_card
from quantkit.commands.convert.report import ConvertReport, ReleaseReport
from quantkit.commands.perplexity.report import with_gates
from quantkit.core.errors import OutputError, UsageError
from quantkit.core.names import some_of
from quantkit.executor.output.destination import free_space_message, has_free_space
from quantkit.executor.output.fingerprint import Stamps
from quantkit.executor.output.journal import Journal, UnknownJournal
from quantkit.io.files import CARD, PROVENANCE, is_weight_file

JOURNAL = ".quantkit-release"


class _Record(BaseModel):
    key: str
    files: dict[str, list[int] | None]
    """The size and modification time of each of the output's files."""
    report: ConvertReport


class Release:
    def __init__(self, folder: Path, trials: Sequence[Plan], stamps: Stamps) -> None:
        """Refuse a folder that cannot take the card, and find the outputs that an interrupted run has published."""
        self._folder, self._trials, self._journal = folder, trials, Journal(folder / JOURNAL)
        self._check_folder()
        self._keys = {each.args.target.label: _key(each, stamps) for each in trials}
        records = {}
        # Another version's outputs are not what this one would write. They are refused, or replaced by --overwrite.
        with self._using_journal(), suppress(UnknownJournal, ValidationError):
            records = {record.key: record for record in map(_Record.model_validate, self._journal.read())}
        self._earlier = [_published(each, records.get(self._keys[each.args.target.label])) for each in trials]
        self.unfinished = [each for each, report in zip(trials, self._earlier, strict=True) if not report]

    def record(self, output: Staged) -> None:
        """Call this before the output is published. The record counts only once these very files are in place."""
        plan, stage, report = output
        for path in filter(is_unedited, (self._folder / name for name in CARD_FILES)):
            path.unlink()  # an earlier release's card is about to become untrue
        files = {file.name: _stamp(stage.locate(file.name)) for file in plan.layout.files}
        record = _Record(key=self._keys[plan.args.target.label], files=files, report=report)
        self._journal.append(record.model_dump(mode="json"))

    def finish(self, reports: Sequence[ConvertReport]) -> ReleaseReport:
        """`reports` are those of the `unfinished` outputs. The card is written only if all outputs are published."""
        new, dry_run = iter(reports), self._trials[0].args.dry_run
        outputs = [earlier or next(new) for earlier in self._earlier]
        warnings = [warning for each in outputs for warning in each.warnings]
        ok = all(each.check is None or each.check.passed for each in outputs)
        if is_whole := ok and not dry_run:
            warnings += write_card(self._folder, self._trials, outputs)
            warnings += self._unlisted_warnings()
            with self._using_journal():
                self._journal.remove()
        if dry_run and self.unfinished:
            destination, total = self.unfinished[0].check_destination(), sum(each.bytes_out for each in reports)
            warnings += [] if has_free_space(destination, total) else [free_space_message(destination, total)]
        card = str(self._folder / CARD) if is_whole else None
        return ReleaseReport(ok=ok, outputs=outputs, card=card, dry_run=dry_run, warnings=list(dict.fromkeys(warnings)))

    @contextmanager
    def _using_journal(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"Cannot use {self._folder / JOURNAL}, which lists the finished outputs: {error.strerror}."
            ) from None

    def _unlisted_warnings(self) -> Iterator[str]:
        ours = {each.args.destination / file.name for each in self._trials for file in each.layout.files}
        found = [*self._folder.glob("*.gguf"), *self._folder.glob(f"*/{PROVENANCE}")]
        if others := sorted(path.relative_to(self._folder).parts[0] for path in found if path not in ours):
            yield f"{self._folder} also holds {some_of(others)}, which the model card does not list."

    def _check_folder(self) -> None:
        folder, source = self._folder, self._trials[0].source
        if is_weight_file(folder.name.lower()) and not folder.is_dir():
            raise UsageError(f"{folder.name} is named like a file, and several outputs need a folder. Name a folder.")
        if folder.is_dir() and folder.samefile(source.folder if source.inventory.shards else source.path):
            raise OutputError(f"The destination {folder} is the source {source.path}. Name another folder.")
        for path in (folder / name for name in CARD_FILES if os.path.lexists(folder / name)):
            if not is_unedited(path):
                raise OutputError(f"{path} would be overwritten, and is not as quantkit wrote it. Move it away.")
            if not (self._trials[0].args.overwrite or (folder / JOURNAL).exists()):
                raise OutputError(f"{path} is an earlier release's. Pass --overwrite to replace it.")
        for name, content in licence_files(self._trials[0].checkpoint).items():
            if os.path.lexists(path := folder / name) and not (path.is_file() and path.read_bytes() == content):
                raise OutputError(f"{path} differs from the source's {name}, which the release needs. Move it away.")


def _key(trial: Plan, stamps: Stamps) -> str:
    """Digest all that decides an output's bytes and its scores."""
    check = trial.args.check
    scoring = check and (check.text.content, check.context, check.windows)
    return hashlib.sha256(
        json.dumps([fingerprint_of(trial, stamps).record, scoring], sort_keys=True).encode()
    ).hexdigest()


def _stamp(path: Path) -> list[int] | None:
    return [(found := path.stat()).st_size, found.st_mtime_ns] if path.is_file() else None


def _published(trial: Plan, record: _Record | None) -> ConvertReport | None:
    """Return the report of an output that is in place, unchanged, and within this run's limits."""
    if not record or any(_stamp(trial.args.destination / name) != stamp for name, stamp in record.files.items()):
        return None
    report = record.report
    check = report.check and trial.args.check and with_gates(report.check, trial.args.check)
    update = {
        "check": check,
        "resumed_bytes": report.bytes_out,
        "path": str(trial.path.with_name(Path(report.path).name)),
    }
    return None if check and not check.passed else report.model_copy(update=update)
