"""Step 4, plan: decide every byte of the output, and where it goes. No tensor data is read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from quantkit.architectures.roles import is_dense_mlp
from quantkit.calibration.corpus import QEP
from quantkit.calibration.smoothing_text import built_in_corpus
from quantkit.commands.convert.args import ConvertArgs
from quantkit.commands.convert.copied_card import with_derived_card
from quantkit.commands.convert.size import fit
from quantkit.core.checkpoint import Checkpoint, Json
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.layout import Layout, OutputFile
from quantkit.core.stored_tensor import StoredTensor
from quantkit.core.units import Costs, Unit, named_types
from quantkit.core.version import __version__
from quantkit.executor.output.destination import Destination, check_file, check_folder
from quantkit.executor.tasks import Job, plan_jobs
from quantkit.formats import registry
from quantkit.formats.gguf.imatrix import read_imatrix
from quantkit.io.files import PROVENANCE, is_weight_file
from quantkit.io.json_files import dump_json
from quantkit.io.source import Source
from quantkit.runner.text import has_tokenizer

if TYPE_CHECKING:
    from quantkit.calibration.sampling import Sample
    from quantkit.calibration.smoothing_pass import Smoothed

PROVENANCE_VERSION = 1


class Measurements(NamedTuple):
    importance: dict[str, StoredTensor]
    """The importance matrix of `--imatrix`: the summed squared inputs of each GGUF tensor."""
    sample: Sample | None = None
    """The token windows of `--calibrate`, which the execute step passes through the model. None in a dry run."""
    smoothed: Smoothed | None = None
    """The factors of a format that smooths by default, which the executor applies. None in a dry run."""
    costs: Sequence[Costs | None] = ()
    """For `--size`, what each type would cost in each of the format's units. Empty in a dry run."""
    sink_mlps: Collection[str] = ()
    """The modules that stay unquantized because they cannot bear rounded inputs. Empty in a dry run."""


class Plan(NamedTuple):
    args: ConvertArgs
    source: Source
    checkpoint: Checkpoint
    measurements: Measurements
    units: list[Unit]
    """The units whose types `--size` or `--recipe` has chosen, or that hold `sink_mlps`."""
    layout: Layout
    jobs: list[Job]
    check_destination: Callable[[], Destination]

    @property
    def is_calibrated(self) -> bool:
        return bool(self.args.corpus and (self.layout.static_scales or any(job.quantizes for job in self.jobs)))

    @property
    def spares_sink_mlps(self) -> bool:
        """Whether calibration looks for `sink_mlps`: it does where it smooths, unless the user has chosen the types."""
        args, target = self.args, self.args.target
        if not (args.corpus and self.layout.smoothing) or target.size or (args.recipe and target.takes_recipe):
            return False
        return any(is_dense_mlp(unit.weights[0]) for unit in args.format.units(self.checkpoint, args.request))

    @property
    def path(self) -> Path:
        """The output's folder, or the file that an engine is given."""
        return _folder_and_stem(self.args, self.source)[0] / (
            self.layout.files[-1].name if self.args.format.suffix else ""
        )


def trial_plans(outputs: Sequence[ConvertArgs], source: Source, checkpoint: Checkpoint) -> list[Plan]:
    """Plan each output before the model is run. A plain conversion needs no other plan."""
    plans = [
        make_plan(args, source, checkpoint, Measurements(read_imatrix(file) if (file := args.request.imatrix) else {}))
        for args in outputs
    ]
    args, needy = outputs[0], next(filter(None, (each.layout.needs_calibration for each in plans)), None)
    if needy and not (args.corpus or args.request.plain_rounding):
        if not has_tokenizer(checkpoint):
            raise CheckpointError(
                f"{needy} needs calibration, and the source has no tokenizer, such as tokenizer.json, "
                "in its folder. Add it, or give an importance matrix with --imatrix."
            )
        return trial_plans([each.with_default_calibration(needy) for each in outputs], source, checkpoint)
    if args.corpus and not any(each.is_calibrated or each.args.target.size for each in plans):
        raise UsageError(f"--calibrate would change nothing: {checkpoint.format} to {args.to} quantizes no weight.")
    return plans


def with_measurements(trial: Plan, measurements: Measurements) -> Plan:
    if measurements.costs or measurements.smoothed or measurements.sink_mlps:
        return make_plan(trial.args, trial.source, trial.checkpoint, measurements)
    return trial._replace(measurements=measurements)


def sharing_reads(plans: Sequence[Plan]) -> list[Plan]:
    """Leave the source in the page cache for the next output, so that the disk reads it only once if it fits there."""
    earlier = [plan._replace(jobs=[job._replace(is_read_again=True) for job in plan.jobs]) for plan in plans[:-1]]
    return [*earlier, *plans[-1:]]


def make_plan(args: ConvertArgs, source: Source, checkpoint: Checkpoint, measurements: Measurements) -> Plan:
    args = args._replace(request=replace(args.request, importance=measurements.importance, allow=args.allow))
    size, recipe = args.target.size, args.recipe if args.target.takes_recipe else None
    units = args.format.units(checkpoint, args.request) if size or recipe or measurements.sink_mlps else []
    types = recipe.types_of(units, args.to) if recipe else {}
    if measurements.sink_mlps:
        units = [unit for unit in units if unit.names[0] in measurements.sink_mlps]
        types = named_types(units, (unit.largest_type for unit in units))
    if size:
        costs = measurements.costs or [None] * len(units)
        types = fit(args.to, size, units, costs, lambda types: _lay_out(args, source, checkpoint, types)[0])
    layout, check_destination = _lay_out(args, source, checkpoint, types)
    if smoothed := measurements.smoothed:
        transfers = [each._replace(rescaling=smoothed.rescalings.get(each.source.name)) for each in layout.transfers]
        layout = replace(layout, transfers=transfers)
    if args.corpus and args.corpus.method == QEP and layout.smoothing:
        raise UsageError("--calibration-method qep does not go with smoothing. Leave it out, or add -o smoothing=0.")
    jobs = plan_jobs(layout.transfers, args.allow)
    return Plan(args, source, checkpoint, measurements, units, layout, jobs, check_destination)


def model_name(args: ConvertArgs, source: Source) -> str:
    return args.name or source.namesake.model_name


def _folder_and_stem(args: ConvertArgs, source: Source) -> tuple[Path, str]:
    """Return the folder that gets the output's files and, for a format with a suffix, their name without it."""
    dst, suffix, label = args.destination, args.format.suffix, args.target.label
    if suffix and dst.suffix == suffix and not dst.is_dir():
        return dst.parent, dst.stem
    if suffix and is_weight_file(dst.name.lower()) and not dst.is_dir():
        raise UsageError(f"{dst.name} is named like another kind of file. End it in {suffix}, or name a folder.")
    return dst, f"{model_name(args, source)}-{label if args.target.size else (label or args.format.name).upper()}"


def _lay_out(
    args: ConvertArgs, source: Source, checkpoint: Checkpoint, types: Mapping[str, str]
) -> tuple[Layout, Callable[[], Destination]]:
    """Return the layout, and a function that checks the destination. The provenance record has no timings or paths."""
    format, request, dst, overwrite = args.format, args.request, args.destination, args.overwrite
    options, adapter = request.options.model_dump(mode="json", exclude_none=True), source.adapter
    provenance: Json = {
        "provenance_version": PROVENANCE_VERSION,
        "quantkit_version": __version__,
        "format": args.to,
        "options": options,
        "skip": list(request.skip),
        **({"include": list(request.include)} if request.include else {}),
        "source": {"name": source.name if source.hub_id else args.name or source.name, "format": checkpoint.format},
        **({"adapter": adapter.name if "/" in adapter.name else model_name(args, source)} if adapter else {}),
        **request.provenance,
        **({"size": args.target.size.text} if args.target.size else {}),
        **({"types": dict(types)} if types else {}),
    }
    if format.default_smoothing(checkpoint, request):
        provenance["calibration"] = built_in_corpus().provenance()
    if versions := registry.plugin_versions(checkpoint.format, args.to):
        provenance["plugins"] = versions  # so that a run never resumes the output of another plugin version
    naming: Json = {"model_name": model_name(args, source), "is_named": bool(args.name)}
    request = replace(request, provenance=provenance, types=types, **naming)
    if suffix := format.suffix:
        folder, stem = _folder_and_stem(args, source)
        inputs = checkpoint.files | {file for file in (request.imatrix,) if file}
        layout = format.layout(checkpoint, replace(request, stem=stem))
        layout = replace(layout, options=options | layout.options)
        return layout, partial(check_file, dst, folder, stem, suffix, source, inputs, layout.files, overwrite)
    layout = with_derived_card(format.layout(checkpoint, request), args.base_model, source.namesake.hub_id)
    layout = replace(layout, options=options | layout.options)
    content = dump_json(provenance | {"options": layout.options} | ({"types": layout.types} if types else {}))
    layout = replace(layout, files=[OutputFile(PROVENANCE, len(content), content), *layout.files])
    return layout, partial(check_folder, dst, source.path, checkpoint.files, layout.files, overwrite)
