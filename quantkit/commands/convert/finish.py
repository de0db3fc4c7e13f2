"""After the outputs: write the HTML page and the recipe if they were asked for, and raise if `--check` failed."""

from pathlib import Path
from typing import NamedTuple

from quantkit.commands import html_page
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.recipe import dump_recipe, is_saved_recipe
from quantkit.commands.convert.report import ConvertReport, ReleaseReport, render_page
from quantkit.commands.perplexity.report import describe_failed_gates
from quantkit.core.errors import OutputError, QualityError, UsageError
from quantkit.io.files import PROVENANCE, File
from quantkit.io.side_files import STANDARD_FILE


class ExtraFiles(NamedTuple):
    html: Path | None
    recipe: Path | None


def check_extra_files(html: File | None, recipe: File | None, args: ConvertArgs) -> ExtraFiles:
    extras = ExtraFiles(html_page.check_path(html), html_page.check_path(recipe, "--save-recipe", [".json"]))
    if not (path := extras.recipe):
        return extras
    if args.release:
        raise UsageError(
            "--save-recipe is for one output. In a release, a GGUF file or a sized folder is a --recipe itself."
        )
    if args.format.mixed_variant("") is None:
        raise UsageError(f"{args.format.name} cannot mix types, so it has no recipe to save.")
    if args.dry_run and args.target.size:
        raise UsageError("A dry run does not search, so --size has no recipe to save.")
    if STANDARD_FILE.fullmatch(path.name) or path.name == PROVENANCE or path.name.endswith(".index.json"):
        raise UsageError(f"{path.name} is the name of a checkpoint's file. Give --save-recipe another name.")
    if path.exists() and (args.dry_run or not is_saved_recipe(path)):
        raise OutputError(f"{path} already exists. Only a real run replaces a recipe, and no other file. Name another.")
    if path.exists() and not args.overwrite:
        raise OutputError(f"{path} already exists. Pass --overwrite to replace it.")
    return extras


def finish(
    args: ConvertArgs, extras: ExtraFiles, report: ConvertReport | ReleaseReport
) -> ConvertReport | ReleaseReport:
    outputs = report.outputs if isinstance(report, ReleaseReport) else [report]
    failures = [text for each in outputs if each.check and (text := describe_failed_gates(each.check))]
    contents = {extras.html: render_page(report, str(args.source.src))} if extras.html else {}
    contents |= {extras.recipe: dump_recipe(args.to, outputs[0].types)} if extras.recipe else {}
    stays_empty = (report.dry_run or failures) and not (args.format.suffix or args.release)
    for path, content in contents.items():
        if stays_empty and path.is_relative_to(args.destination):
            report.warnings.append(f"{path} was not written, since it is inside DST and no output was written.")
        else:
            html_page.write(path, content)
    if failures:
        kept = "The other outputs were written, but no card" if len(failures) < len(outputs) else "Nothing was written"
        raise QualityError(f"{' '.join(failures)} {kept}. Raise the limit, or use --skip.", report)
    return report
