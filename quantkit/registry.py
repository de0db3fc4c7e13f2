"""The installed formats: finding one by name, or by what a source holds."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple

from pydantic import ValidationError

from quantkit import limits, plugins
from quantkit.architectures.config import find_quantization_config
from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.roles import Role, role_of
from quantkit.checkpoint import Checkpoint, Omission
from quantkit.contents import an_adapter, is_adapter, no_weights, not_a_checkpoint
from quantkit.errors import CheckpointError, PluginError, UsageError
from quantkit.findings import refusal
from quantkit.format import Format, Options
from quantkit.inputs import refuse
from quantkit.jsonfiles import describe
from quantkit.source import Source

_UNKNOWN = "unknown-format"


class Installed(NamedTuple):
    format: Format
    package: str


@cache
def installed_formats() -> dict[str, Installed]:
    manager = plugins.manager()
    packages = {plugin: dist.project_name for plugin, dist in manager.list_plugin_distinfo()}
    formats: dict[str, Installed] = {}
    for implementation in manager.hook.quantkit_formats.get_hookimpls():
        package = packages[implementation.plugin]
        for format in implementation.function():  # type: ignore[attr-defined]
            if taken := formats.get(format.name.lower()):
                raise PluginError(f"{taken.package} and {package} both provide {format.name}. Uninstall one.")
            formats[format.name.lower()] = Installed(format, package)
    if not formats:
        raise PluginError("No formats are registered. Install quantkit with pip, which registers its own.")
    return dict(sorted(formats.items()))


def find_target(spelling: str) -> tuple[Format, str]:
    """The format and variant that `--to NAME[:VARIANT]` names."""
    name, _, variant = spelling.strip().lower().partition(":")
    formats = {key: found.format for key, found in installed_formats().items()}
    targets = [each.spell(v) for each in formats.values() if each.writable for v in each.variants]
    if format := formats.get(name):
        if not format.writable:
            raise UsageError(f"{name} can be read but not written. Choose from {', '.join(targets)}.")
        if (variant := variant or format.variants[0]) in format.variants:
            return format, variant
    guess = "".join(f" Did you mean {close}?" for close in get_close_matches(spelling.lower(), targets, 1))
    raise UsageError(f"There is no format {spelling!r}.{guess} Choose from {', '.join(targets)}.")


def parse_options(format: Format, options: Mapping[str, object]) -> Options:
    known = format.options.model_fields
    if unknown := [key for key in options if key not in known]:
        offer = f"Its options are: {', '.join(known)}." if known else "It takes no options."
        raise UsageError(f"{format.name} has no option {unknown[0]!r}. {offer}")
    try:
        return format.options.model_validate(options)
    except ValidationError as error:
        raise UsageError(f"Wrong option for {format.name}: {describe(error)}.") from None


def open_checkpoint(source: Source) -> Checkpoint:
    return identify(source)[1]


def identify(source: Source) -> tuple[Format, Checkpoint]:
    """The format that a source is in, and what that reads."""
    if is_adapter(source.shards.tensors):
        raise an_adapter(source.path)
    for found in installed_formats().values():
        # A quantization config alone makes a format answer, even where there are no weights.
        if found.format.detect(source) and (checkpoint := _open(found.format, source)).weights:
            _check_stacks(checkpoint, source)
            pickled = any(file.endswith(".bin") for file in source.inventory.shards)
            return found.format, _without_tied_head(checkpoint) if pickled else checkpoint
    raise _what_it_is(source)


def _open(format: Format, source: Source) -> Checkpoint:
    """A format that meets a scheme it cannot read does not know what else is installed, so that is added here."""
    try:
        return format.open(source)
    except CheckpointError as error:
        if not any(each.code == _UNKNOWN for each in error.findings):
            raise
        said = f" The config has {method}." if (method := _method(source)) else ""
        installed = _installed()
        findings = (
            each._replace(message=each.message + said, remedy=f"{each.remedy} {installed}")
            if each.code == _UNKNOWN
            else each
            for each in error.findings
        )
        raise refusal(*findings) from None


def _check_stacks(checkpoint: Checkpoint, source: Source) -> None:
    """Planning takes a stack apart, so each of its matrices counts as a tensor."""
    stacks = (weight for weight in checkpoint.weights.values() if len(weight.shape) == 3)
    count = sum(each.shape[0] for each in stacks if each.encoding.quantized or role_of(each) == Role.EXPERT)
    limits.TENSORS.check(count, source.path)


def _without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """A .bin file lists a tied head as a second name for the embedding. In safetensors, transformers leaves it out."""
    config, weights = checkpoint.config, checkpoint.weights.values()
    # transformers omits the key only where it is true. In a config from elsewhere, the model class may not tie.
    assumed = [] if "transformers_version" in config else ["lm_head.weight"]
    embeddings = [weight.parts for weight in weights if role_of(weight) == Role.EMBEDDING]
    heads = [weight.name for weight in weights if role_of(weight) == Role.HEAD and weight.parts in embeddings]
    if not ties_embeddings(config, assumed):
        return checkpoint
    return replace(
        checkpoint,
        weights={weight.name: weight for weight in weights if weight.name not in heads},
        dropped=[*checkpoint.dropped, *(Omission(name, "it is the embedding, tied to it") for name in heads)],
    )


def _what_it_is(source: Source) -> CheckpointError:
    if not source.inventory.shards:
        return no_weights(source.path, source.inventory) if source.path.is_dir() else not_a_checkpoint(source.path)
    if not source.shards.tensors:
        return refuse("no-weights", source.path, "holds no tensors", "Fetch or export the model again.")
    fault = "holds no bf16, fp16 or fp32 tensors, and no quantization config"
    if method := _method(source):
        fault = f"is quantized in a way that no format reads ({method})"
    return refuse(_UNKNOWN, source.path, fault, _installed())


def _method(source: Source) -> str | None:
    """The keys that name the source's quantization, with their values, if it has a config for one."""
    if not (config := find_quantization_config(source)):
        return None
    details = config["quantization"] if isinstance(config.get("quantization"), dict) else config
    keys = ("quant_method", "format", "quant_algo", "bits")
    return ", ".join(f"{key} {details[key]!r}" for key in keys if details.get(key)) or "no quant_method"


def _installed() -> str:
    return f"The installed formats are {', '.join(installed_formats())}."
