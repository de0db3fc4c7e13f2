"""The arguments of `convert`, parsed and checked before any checkpoint is opened."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from quantkit.calibration.corpus import AUTO, GPTQ, METHODS, Corpus, Files, is_word, listed, read_corpus
from quantkit.commands.convert.recipe import Recipe
from quantkit.commands.convert.targets import Target
from quantkit.commands.perplexity.args import PerplexityArgs
from quantkit.core.errors import UsageError
from quantkit.core.sizes import parse_max_memory, parse_optional_size
from quantkit.formats.base import Format, Request
from quantkit.io.files import File, as_path
from quantkit.io.model_card import is_hub_id
from quantkit.runner.text import FULL, read_text

DEFAULT_MAX_INCREASE = 25.0
"""The rise in perplexity, in percent, that `--check` allows: more than a usable model's, far below a broken one's."""

NO_CALIBRATION = "none"


class SourceArgs(NamedTuple):
    src: File
    revision: str | None
    token: str | None
    stream: bool
    lora: File | None


class ConvertArgs(NamedTuple):
    """The arguments of one output. Those of one run differ only in `destination`, `target` and `request`."""

    source: SourceArgs
    destination: Path
    target: Target
    request: Request
    devices: tuple[str, ...]
    max_memory: int | None
    overwrite: bool
    allow: tuple[str, ...]
    dry_run: bool
    corpus: Corpus | None
    recipe: Recipe | None
    """It applies to a target that `takes_recipe`."""
    name: str | None
    base_model: str | None
    release: Path | None
    """DST, if it is the folder for several outputs."""
    check: PerplexityArgs | None = None
    ray: str | None = None
    calibrates_for: str | None = None
    """If `--calibrate auto` was not given but is the default: the tensor type that needs it."""

    @property
    def format(self) -> Format:
        return self.target.format

    @property
    def to(self) -> str:
        return self.format.spell(self.request.variant)

    @property
    def budget_bytes(self) -> int:
        return parse_max_memory(self.max_memory)

    def for_output(self, target: Target, request: Request) -> "ConvertArgs":
        """In a release, a format that is stored as a folder gets a subfolder."""
        subfolder = target.label if self.release and not target.format.suffix else ""
        return self._replace(destination=self.destination / subfolder, target=target, request=request)

    def with_check(
        self,
        enabled: bool,
        text: File | None,
        context: int | None,
        windows: int | None,
        max_increase: float | None,
        max_kl: float | None,
    ) -> "ConvertArgs":
        if enabled:
            limit = DEFAULT_MAX_INCREASE if max_increase is None else max_increase
            check = PerplexityArgs(read_text(text), self.devices[0], self.budget_bytes, FULL, context, windows)
            return self._replace(check=check._replace(max_increase=limit, max_kl=max_kl).checked())
        if any(each is not None for each in (text, context, windows, max_increase, max_kl)):
            other = ", or use --calibration-windows and --calibration-context" if self.corpus else ""
            raise UsageError(
                f"--text, --context, --windows, --max-increase and --max-kl belong to --check. Add it{other}."
            )
        return self

    def with_ray(self, ray: str | None) -> "ConvertArgs":
        """Set `--ray`, and refuse flags that conflict with `--ray` or `--stream`. Call this after `with_check`."""
        if ray is not None and not ray.strip():
            raise UsageError("--ray takes a cluster's address, such as head:6379, or auto or local.")
        if ray and ":" in self.devices[0]:
            raise UsageError("Under --ray, Ray assigns the GPUs. Give --device auto, cuda or cpu.")
        calibrating = "--size" if self.target.size else "--calibrate"
        if ray and self.corpus:
            raise UsageError(
                f"{calibrating} passes text through one layer after another, so it stays on one machine. Leave out "
                "--ray; or, for GGUF, run `quantkit imatrix` first and give --imatrix."
            )
        if ray and not find_spec("ray"):
            raise UsageError("--ray needs Ray, which is an optional dependency: pip install 'quantkit[ray]'.")
        if self.source.stream and (flag := calibrating if self.corpus else "--check" if self.check else None):
            raise UsageError(f"{flag} runs the source model, which --stream never stores. Leave out one of the two.")
        return self._replace(ray=ray and ray.strip())

    def with_default_calibration(self, needed_by: str) -> "ConvertArgs":
        if flag := "--ray" if self.ray else "--stream" * self.source.stream:
            raise UsageError(
                f"{needed_by} needs calibration, which does not go with {flag}. Leave that out, or give "
                "an importance matrix with --imatrix."
            )
        corpus = parse_corpus(AUTO, None, None, None)
        assert corpus
        request = replace(self.request, calibrated=True, provenance={"calibration": corpus.provenance()})
        return self._replace(corpus=corpus, request=request, calibrates_for=needed_by)

    @property
    def notes(self) -> list[str]:
        default = f"--calibrate auto is the default here, since {self.calibrates_for} needs calibration."
        return [default] * bool(self.calibrates_for) + self._distribution_notes

    @property
    def _distribution_notes(self) -> list[str]:
        """Notes for a run on several GPUs or on Ray: the extra storage it needs, and the steps that are not spread."""
        steps = [step for step, asked in (("Calibration", self.corpus), ("The check", self.check)) if asked]
        if self.ray:
            space = "Under --ray, the storage temporarily needs space for one more output file for each worker."
            twice = "Under --ray, --stream fetches the weights twice: to convert them, and to verify their hashes."
            local = [f"{step} runs on this machine, not on the cluster." for step in steps]
            return [space, *[twice] * self.source.stream, *local]
        return [f"{step} runs on {self.devices[0]} alone." for step in steps if len(self.devices) > 1]


def as_tuple(texts: Iterable[str]) -> tuple[str, ...]:
    return (texts,) if isinstance(texts, str) else tuple(texts)


def is_plain_rounding(calibrate: Files | None) -> bool:
    return any(is_word(each, NO_CALIBRATION) for each in listed(calibrate or []))


def calibration_files(calibrate: Files | None, imatrix: File | None, is_sized: bool) -> Files | None:
    if is_sized and (imatrix is not None or is_plain_rounding(calibrate)):
        other = "--calibrate none" if imatrix is None else "--imatrix"
        raise UsageError(f"--size measures the model on text and calibrates it, so it does not go with {other}.")
    return AUTO if is_sized and calibrate is None else calibrate


def check_name(name: str | None) -> str | None:
    if name is not None and not (name.isprintable() and re.fullmatch(r"[^./\\|` ][^/\\|`]{0,99}", name)):
        raise UsageError(f"--name takes a model's name that can begin a file name, without an owner, not {name!r}.")
    return name


def check_base_model(base_model: str | None, has_card: bool) -> str | None:
    if base_model is not None and not has_card:
        raise UsageError("--base-model is for a model card, and a single GGUF file has none. Leave it out.")
    if base_model is not None and not is_hub_id(base_model):
        raise UsageError(f"--base-model takes a hub id such as OWNER/MODEL, not {base_model!r}.")
    return base_model


def parse_corpus(files: Files | None, windows: int | None, context: int | None, method: str | None) -> Corpus | None:
    if method is not None and method.lower() not in METHODS:
        raise UsageError(f"--calibration-method takes {' or '.join(METHODS)}, not {method!r}.")
    if files is not None and not is_plain_rounding(files):
        return read_corpus(files, windows, context, "--calibration-")._replace(method=(method or GPTQ).lower())
    if files is not None and len(listed(files)) > 1:
        raise UsageError("--calibrate none asks for plain rounding, so it takes no other --calibrate beside it.")
    if windows is not None or context is not None:
        raise UsageError("--calibration-windows and --calibration-context belong to --calibrate FILE or auto. Add it.")
    if method is not None:
        raise UsageError("--calibration-method belongs to --calibrate FILE or auto. Add it.")
    return None


def parse_requests(
    targets: Sequence[Target],
    skip: Iterable[str],
    include: Iterable[str],
    max_shard_size: int | str | None,
    imatrix: File | None,
    corpus: Corpus | None,
    plain_rounding: bool,
) -> list[Request]:
    formats = [target.format for target in targets]
    format = formats[0]
    if (included := as_tuple(include)) and not any(each.takes_include for each in formats):
        raise UsageError(f"{format.name} has no use for --include, which is for the quantized safetensors formats.")
    if imatrix is not None and not any(each.takes_imatrix for each in formats):
        raise UsageError(f"{format.name} has no use for --imatrix.")
    if imatrix is not None and corpus:
        raise UsageError("--calibrate measures everything that --imatrix holds. Give one of the two.")
    if imatrix is not None and plain_rounding:
        raise UsageError("--calibrate none asks for plain rounding, and --imatrix weights it. Give one of the two.")
    skipped, provenance = as_tuple(skip), {"calibration": corpus.provenance()} if corpus else {}
    return [
        Request(
            target.variant,
            target.options,
            skipped,
            parse_optional_size(max_shard_size, "--max-shard-size"),
            as_path(imatrix, "--imatrix") if imatrix is not None and target.format.takes_imatrix else None,
            calibrated=corpus is not None,
            provenance=provenance,
            plain_rounding=plain_rounding,
            include=included if target.format.takes_include else (),
        )
        for target in targets
    ]
