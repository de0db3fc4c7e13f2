"""Step 4, plan: decide every byte of the output, and where it goes. No tensor data is read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from quantkit.calibration.corpus import QEP
from quantkit.calibration.smoothing_text import built_in_corpus
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.measure import Measurements
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import UsageError
from quantkit.core.layout import Layout, OutputFile
from quantkit.core.version import __version__
from quantkit.executor.output.destination import Destination, check_file, check_folder
from quantkit.executor.tasks import Job, plan_jobs
from quantkit.formats import registry
from quantkit.io.files import PROVENANCE, is_weight_file
from quantkit.io.json_files import dump_json
from quantkit.io.source import Source

PROVENANCE_VERSION = 1


class Plan(NamedTuple):
    source: Source
    checkpoint: Checkpoint
    measurements: Measurements
    layout: Layout
    jobs: list[Job]
    check_destination: Callable[[], Destination]


def make_plan(args: ConvertArgs, source: Source, checkpoint: Checkpoint, measurements: Measurements) -> Plan:
    args = args._replace(request=replace(args.request, importance=measurements.importance, allow=args.allow))
    layout, check_destination = _lay_out(args, source, checkpoint)
    if smoothed := measurements.smoothed:
        transfers = [each._replace(rescaling=smoothed.rescalings.get(each.source.name)) for each in layout.transfers]
        layout = replace(layout, transfers=transfers)
    jobs = plan_jobs(layout.transfers, args.allow)
    if args.corpus and not (layout.static_scales or any(job.quantizes for job in jobs)):
        raise UsageError(f"--calibrate would change nothing: {checkpoint.format} to {args.to} quantizes no weight.")
    if args.corpus and args.corpus.method == QEP and layout.smoothing:
        raise UsageError("--calibration-method qep does not go with smoothing. Leave it out, or add -o smoothing=0.")
    return Plan(source, checkpoint, measurements, layout, jobs, check_destination)


def try_plan(args: ConvertArgs, source: Source, checkpoint: Checkpoint, measurements: Measurements) -> Layout:
    """Make a trial plan and check its destination, before anything slow is measured."""
    plan = make_plan(args, source, checkpoint, measurements)
    plan.check_destination()
    return plan.layout


def _lay_out(args: ConvertArgs, source: Source, checkpoint: Checkpoint) -> tuple[Layout, Callable[[], Destination]]:
    """Return the layout, and a function that checks the destination. The provenance record has no timings or paths."""
    format, request, dst, overwrite = args.format, args.request, args.destination, args.overwrite
    options = request.options.model_dump(mode="json", exclude_none=True)
    provenance: Json = {
        "provenance_version": PROVENANCE_VERSION,
        "quantkit_version": __version__,
        "format": args.to,
        "options": options,
        "skip": list(request.skip),
        **({"include": list(request.include)} if request.include else {}),
        "source": {"name": source.name, "format": checkpoint.format},
        **request.provenance,
    }
    if format.default_smoothing(checkpoint, request):
        provenance["calibration"] = built_in_corpus().provenance()
    if versions := registry.plugin_versions(checkpoint.format, args.to):
        provenance["plugins"] = versions  # so that a run never resumes the output of another plugin version
    request = replace(request, model_name=source.model_name, provenance=provenance)
    if suffix := format.suffix:
        folder, stem = dst, f"{source.model_name}-{(request.variant or format.name).upper()}"
        if dst.suffix == suffix and not dst.is_dir():
            folder, stem = dst.parent, dst.stem
        elif is_weight_file(dst.name.lower()) and not dst.is_dir():
            raise UsageError(f"{dst.name} is named like another kind of file. End it in {suffix}, or name a folder.")
        inputs = checkpoint.files | {file for file in (request.imatrix,) if file}
        layout = format.layout(checkpoint, replace(request, stem=stem))
        layout = replace(layout, options=options | layout.options)
        return layout, partial(check_file, dst, folder, stem, suffix, source, inputs, layout.files, overwrite)
    layout = format.layout(checkpoint, request)
    layout = replace(layout, options=options | layout.options)
    content = dump_json(provenance | {"options": layout.options})
    layout = replace(layout, files=[OutputFile(PROVENANCE, len(content), content), *layout.files])
    return layout, partial(check_folder, dst, source.path, checkpoint.files, layout.files, overwrite)
