"""The installed formats: look one up by name, detect a source's format, or name the plugin that is missing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from quantkit.architectures.config import main_dtype
from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.roles import Role, role_of
from quantkit.core import limits, plugins
from quantkit.core.checkpoint import Checkpoint, Json, Omission
from quantkit.core.errors import CheckpointError, Finding, PluginError, QuantkitError, UsageError, refusal, refuse
from quantkit.core.hookspecs import PROJECT
from quantkit.core.plugins import Collected, Provided, collect, load_failures
from quantkit.encodings.dense import Dense
from quantkit.formats.base import Format, Options
from quantkit.formats.hf.configs import find_rotation, has_leftover_config, quantization_config, quantization_configs
from quantkit.formats.hf.mlx_layout import has_mlx_layout
from quantkit.formats.suggestions import suggest_format
from quantkit.io.json_files import describe_errors
from quantkit.io.source import Source
from quantkit.io.unreadable import adapter_error, is_adapter, no_weights_error, unsupported_file_error

_UNKNOWN_FORMAT = "unknown-format"


def find_target(target_name: str) -> tuple[Format, str]:
    """Return the format and variant that `--to NAME[:VARIANT]` names."""
    name, _, variant = target_name.strip().lower().partition(":")
    formats = {key: found.item for key, found in installed_formats().items()}
    writable = {key: each for key, each in formats.items() if each.writable}
    fault = f"There is no format {target_name!r}."
    hint = f"Choose from {', '.join(writable)}; `quantkit formats` describes them."
    if format := writable.get(name):
        if (variant := variant or format.variants[0]) in format.variants:
            return format, variant
        hint = f"Choose from {', '.join(map(format.spell, format.variants))}."
    elif name in formats:
        fault = f"{name} can be read but not written."
    elif install_hint := install_hint_for_name(name):
        raise UsageError(f"The format {name} is not installed. {install_hint}")
    targets = [*writable, *(each.spell(variant) for each in writable.values() for variant in each.variants if variant)]
    raise UsageError(" ".join(filter(None, [fault, suggest_format(target_name, targets), hint, *plugin_problems()])))


def plugin_versions(*target_names: str) -> dict[str, str]:
    """Return the versions of the packages, other than quantkit, that provide these formats."""
    found = (installed_formats().get(name.partition(":")[0].lower()) for name in target_names)
    return {each.package: each.version for each in found if each and each.package != PROJECT}


def parse_options(format: Format, options: Mapping[str, object]) -> Options:
    known = format.options.model_fields
    if unknown := [key for key in options if key not in known]:
        hint = f"Its options are: {', '.join(known)}." if known else "It takes no options."
        raise UsageError(f"{format.name} has no option {unknown[0]!r}. {hint}")
    try:
        return format.options.model_validate(options)
    except ValidationError as error:
        raise UsageError(f"Wrong option for {format.name}: {describe_errors(error)}.") from None


def open_checkpoint(source: Source) -> Checkpoint:
    return identify(source)[1]


def identify(source: Source) -> tuple[Format, Checkpoint]:
    """Detect the source's format and open it. Return the format and the checkpoint."""
    if source.is_adapter or is_adapter(source.shards.tensors):
        raise adapter_error(source.path)
    is_leftover = has_leftover_config(source) and not has_mlx_layout(source)
    format, checkpoint = _open_despite_config(source) if is_leftover else _open_detected(source, [])
    if source.inventory.shards and (rotation := find_rotation(source)) and not _is_foreign(format):
        fault = (
            f"has {rotation}, so its weights are rotated, and are right only for a runtime that rotates their inputs"
        )
        raise refuse(_UNKNOWN_FORMAT, source.path, fault, "Start from the original model.")
    _check_stack_limit(checkpoint, source)
    checkpoint = replace(checkpoint, warnings=[*source.warnings, *checkpoint.warnings])
    pickled = any(file.endswith(".bin") for file in source.inventory.shards)
    return format, _without_tied_head(checkpoint) if pickled else checkpoint


def _is_foreign(format: Format) -> bool:
    """Whether the format is from a third party's plugin, which may know what quantkit does not."""
    ours = PROJECT, *(f"{PROJECT}-{each.folder}" for each in _KNOWN_PLUGINS)
    return installed_formats()[format.name.lower()].package not in ours


def _open_despite_config(source: Source) -> tuple[Format, Checkpoint]:
    """Open unquantized tensors without their quantization config, unless some format has a use for it after all."""
    failures: list[str] = []
    dtype = main_dtype((each.dtype, each.shape) for each in source.shards.tensors.values())
    try:
        format, checkpoint = _open_detected(source, failures)
    except CheckpointError:
        if failures or plugin_problems() or not dtype:  # the plugin that is broken may be the config's own
            raise
    else:
        if _is_foreign(format) or checkpoint.kv_scales or not dtype:
            return format, checkpoint
    format = installed_formats(built_in_only=True)[Dense(dtype).label].item
    checkpoint = format.open(source)
    reason = f"a left-over quantization config ({_describe_method(source)}), since no weight is quantized"
    configs = {place: Omission(place, reason) for place in quantization_configs(source)}
    others = (each for each in checkpoint.dropped if each.name not in configs)
    return format, replace(checkpoint, dropped=[*configs.values(), *others])


def _open_detected(source: Source, failures: list[str]) -> tuple[Format, Checkpoint]:
    """Open the source in the first format that reads it. `failures` collects the plugins that fail to detect."""
    unsupported: list[Finding] = []
    for format in _detecting_formats(source, failures):
        try:
            checkpoint = format.open(source)
        except CheckpointError as error:
            if not any(each.code == _UNKNOWN_FORMAT for each in error.findings):
                raise
            unsupported = list(error.findings)  # a plugin may be able to read this scheme
            continue
        if checkpoint.weights:  # a format may detect a config that has no tensors
            return format, checkpoint
    if unsupported:
        raise _unsupported_scheme_error(unsupported, source, failures)
    raise _unrecognized_source_error(source, failures)


def _detecting_formats(source: Source, failures: list[str]) -> Iterator[Format]:
    """Yield the formats that detect the source. The built-in ones come before any plugin is imported."""
    yield from (each.item for each in installed_formats(built_in_only=True).values() if each.item.detect(source))
    for format, package, version in formats_by_precedence():
        try:
            detected = package != PROJECT and format.detect(source)
        except QuantkitError:
            raise
        except Exception as error:
            failures.append(plugins.describe_failure(package, version, f"detecting {format.name}", error))
            continue
        if detected:
            yield format


def _unsupported_scheme_error(findings: list[Finding], source: Source, failures: list[str]) -> CheckpointError:
    """Add the source's quantization method and the installed formats to a format's `unknown-format` findings."""
    details = f" The config has {method}." if (method := _describe_method(source)) else ""
    hint = _unknown_format_remedy(source, failures)
    for index, each in enumerate(findings):
        if each.code == _UNKNOWN_FORMAT:
            findings[index] = each._replace(message=each.message + details, remedy=f"{each.remedy} {hint}")
    return refusal(*findings)


def _check_stack_limit(checkpoint: Checkpoint, source: Source) -> None:
    """Apply the limit on tensors to the matrices in stacks, since planning splits each stack."""
    stacks = (weight for weight in checkpoint.weights.values() if len(weight.shape) == 3)
    count = sum(each.shape[0] for each in stacks if each.encoding.quantized or role_of(each) == Role.EXPERT)
    limits.TENSORS.check(count, source.path)


def _without_tied_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop a tied head, which a .bin file lists as an alias of the embedding and a safetensors file omits."""
    config, weights = checkpoint.config, checkpoint.weights.values()
    # transformers omits tie_word_embeddings only when it is true. Other tools' models may be untied without it.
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


def _unrecognized_source_error(source: Source, failures: list[str]) -> CheckpointError:
    if not source.inventory.shards:
        return (
            no_weights_error(source.path, source.inventory)
            if source.path.is_dir()
            else unsupported_file_error(source.path)
        )
    if not source.shards.tensors:
        return refuse("no-weights", source.path, "holds no tensors", "Fetch or export the model again.")
    fault = "holds no bf16, fp16 or fp32 tensors, and no quantization config"
    if has_mlx_layout(source):
        fault = "is in MLX's layout"
    elif method := _describe_method(source):
        fault = f"is quantized in a way that no installed format reads ({method})"
    return refuse(_UNKNOWN_FORMAT, source.path, fault, _unknown_format_remedy(source, failures))


def _describe_method(source: Source) -> str | None:
    """Describe the config keys that name the source's quantization method. Return None if there is no config."""
    if not (config := quantization_config(source)):
        return None
    details = config["quantization"] if isinstance(config.get("quantization"), dict) else config
    keys = ("quant_method", "format", "quant_algo", "bits")
    return ", ".join(f"{key} {details[key]!r}" for key in keys if details.get(key)) or "no quant_method"


def _unknown_format_remedy(source: Source, failures: list[str]) -> str:
    config = quantization_config(source)
    install_hint = install_hint_for_name("mlx") if has_mlx_layout(source) else install_hint_for_config(config)
    listed = f"The installed formats are {', '.join(installed_formats())}."
    return " ".join([install_hint or "Start from the unquantized model.", listed, *plugin_problems(), *failures])


_FORMAT_NAME = re.compile(r"[a-z0-9][a-z0-9._-]*")


def installed_formats(built_in_only: bool = False) -> dict[str, Provided[Format]]:
    return _collect_formats(built_in_only).by_name


def formats_by_precedence() -> list[Provided[Format]]:
    """Where two formats read the same source, one that is also written names it best."""
    return sorted(installed_formats().values(), key=lambda each: not each.item.writable)


def plugin_problems() -> list[str]:
    """Return a message for each installed plugin or format that cannot be used. This imports every plugin."""
    return [*load_failures(), *_collect_formats(False).problems]


def _collect_formats(built_in_only: bool) -> Collected[Format]:
    return collect("quantkit_formats", "format", _check_format, built_in_only)


def _check_format(item: Any) -> None:
    if not isinstance(item, Format):
        raise PluginError(f"it returned {item!r}, which is not an instance of Format")
    if not _FORMAT_NAME.fullmatch(item.name.lower()) or not isinstance(item.summary, str):
        raise PluginError(f"the format {item.name!r} needs a summary, and a name of letters, digits and hyphens")
    if isinstance(item.variants, str) or not item.variants or any(each != each.lower() for each in item.variants):
        raise PluginError(f"the variants of {item.name} must be a tuple of names in lower case")


class _KnownPlugin(NamedTuple):
    folder: str
    formats: tuple[str, ...]
    markers: tuple[str, ...]
    """The values of quant_method, quant_algo, format or expert_dtype that identify the plugin's checkpoints."""


_KNOWN_PLUGINS = (
    _KnownPlugin(
        "microscaling",
        ("mxfp8", "mxfp4", "nvfp4"),
        (
            "mxfp8-quantized",
            "mxfp4-pack-quantized",
            "nvfp4-pack-quantized",
            "nvfp4",
            "w4a16_nvfp4",
            "mxfp4",
            "mxfp8",
            "mixed_precision",
            "fp4",
        ),
    ),
    _KnownPlugin("int4", ("w4a16",), ("pack-quantized", "naive-quantized", "awq", "gptq")),
    _KnownPlugin("bnb", (), ("bitsandbytes",)),
    _KnownPlugin("mlx", ("mlx",), ()),
)
_METHOD_BY_KEY = {"q_group_size": "awq", "w_bit": "awq", "desc_act": "gptq"}  # older sidecar files lack quant_method


def install_hint_for_name(name: str) -> str | None:
    """Say how to install the plugin that writes this format, if the plugin is known and missing."""
    return _install_hint([each for each in _KNOWN_PLUGINS if name in each.formats])


def install_hint_for_config(config: Json) -> str | None:
    """Say how to install the plugin that reads this quantization config, if the plugin is known and missing."""
    groups = config.get("config_groups")
    places = [config, config.get("quantization"), *(groups.values() if isinstance(groups, dict) else ())]
    keys = "quant_method", "quant_algo", "format", "expert_dtype"
    markers = {str(place.get(key)).lower() for place in places if isinstance(place, dict) for key in keys}
    if not config.get("quant_method"):
        markers.update(marker for key, marker in _METHOD_BY_KEY.items() if key in config)
    return _install_hint([each for each in _KNOWN_PLUGINS if markers.intersection(each.markers)])


def _install_hint(found: list[_KnownPlugin]) -> str | None:
    if folder := next((each.folder for each in found if f"quantkit-{each.folder}" not in plugins.packages()), None):
        return f"Install the plugin quantkit-{folder}: `pip install ./plugins/{folder}` in quantkit's repository."
    return None
