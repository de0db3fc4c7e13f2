"""The installed formats: finding one by name, or by what a source holds."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches

from pydantic import ValidationError

from quantkit.architectures.embeddings import ties_embeddings
from quantkit.architectures.roles import Role, role_of
from quantkit.core import limits, plugins
from quantkit.core.checkpoint import Checkpoint, Omission
from quantkit.core.errors import CheckpointError, Finding, QuantkitError, UsageError, refusal, refuse
from quantkit.core.hookspecs import PROJECT
from quantkit.formats import installed
from quantkit.formats.base import Format, Options
from quantkit.formats.hf.configs import quantization_config
from quantkit.io.json_files import describe
from quantkit.io.source import Source
from quantkit.io.unreadable import an_adapter, is_adapter, no_weights, not_a_checkpoint

_UNKNOWN = "unknown-format"


def find_target(spelling: str) -> tuple[Format, str]:
    """The format and variant that `--to NAME[:VARIANT]` names."""
    name, _, variant = spelling.strip().lower().partition(":")
    formats = {key: found.item for key, found in installed.formats().items()}
    writable = {key: each for key, each in formats.items() if each.writable}
    offer = f"Choose from {', '.join(writable)}; `quantkit formats` describes them."
    if format := formats.get(name):
        if not format.writable:
            raise UsageError(f"{name} can be read but not written. {offer}")
        if (variant := variant or format.variants[0]) in format.variants:
            return format, variant
        writable, offer = {name: format}, f"Choose from {', '.join(map(format.spell, format.variants))}."
    elif advice := installed.install_hint_for_name(name):
        raise UsageError(f"The format {name} is not installed. {advice}")
    guess = f" Did you mean {' or '.join(meant)}?" if (meant := _guess(spelling, writable.values())) else ""
    raise UsageError(" ".join([f"There is no format {spelling!r}.{guess} {offer}", *installed.problems()]))


def _guess(spelling: str, formats: Collection[Format]) -> list[str]:
    """Other tools name a format by one word of ours, as in Q4_K_M, ue8m0 or FP8_DYNAMIC. Failing that, a typo."""
    typed = spelling.strip().lower()
    targets = [each.spell(variant) for each in formats for variant in each.variants]
    words = set(re.split(r"[-_]", typed))
    return (
        [target for target in targets if target.endswith(f":{typed}")]
        or get_close_matches(typed, targets, 1, cutoff=0.8)
        or [each.name for each in formats if words.intersection(each.name.split("-"))]
    )


def third_parties(*spellings: str) -> dict[str, str]:
    """The versions of the packages, other than quantkit, that provide these formats."""
    found = (installed.formats().get(spelling.partition(":")[0].lower()) for spelling in spellings)
    return {each.package: each.version for each in found if each and each.package != PROJECT}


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
    failures: list[str] = []
    unread: list[Finding] = []
    for format in _candidates(source, failures):
        try:
            checkpoint = format.open(source)
        except CheckpointError as error:
            if not any(each.code == _UNKNOWN for each in error.findings):
                raise
            unread = list(error.findings)  # a plugin may know this variety of the format
            continue
        if checkpoint.weights:  # a quantization config alone makes a format answer
            _check_stacks(checkpoint, source)
            pickled = any(file.endswith(".bin") for file in source.inventory.shards)
            return format, _without_tied_head(checkpoint) if pickled else checkpoint
    raise _refuse_unread(unread, source, failures) if unread else _what_it_is(source, failures)


def _candidates(source: Source, failures: list[str]) -> Iterator[Format]:
    """The formats that detect it. No other package is imported until the built-in ones have had their turn."""
    yield from (each.item for each in installed.formats(built_in_only=True).values() if each.item.detect(source))
    for format, package, version in installed.formats().values():
        try:
            detected = package != PROJECT and format.detect(source)
        except QuantkitError:
            raise
        except Exception as error:
            failures.append(plugins.describe_failure(package, version, f"detecting {format.name}", error))
            continue
        if detected:
            yield format


def _refuse_unread(findings: list[Finding], source: Source, failures: list[str]) -> CheckpointError:
    """A format that meets a scheme it cannot read does not know what else is installed, so that is added here."""
    said = f" The config has {method}." if (method := _method(source)) else ""
    offer = _offer(source, failures)
    return refusal(
        *(
            each._replace(message=each.message + said, remedy=f"{each.remedy} {offer}")
            if each.code == _UNKNOWN
            else each
            for each in findings
        )
    )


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


def _what_it_is(source: Source, failures: list[str]) -> CheckpointError:
    if not source.inventory.shards:
        return no_weights(source.path, source.inventory) if source.path.is_dir() else not_a_checkpoint(source.path)
    if not source.shards.tensors:
        return refuse("no-weights", source.path, "holds no tensors", "Fetch or export the model again.")
    fault = "holds no bf16, fp16 or fp32 tensors, and no quantization config"
    if method := _method(source):
        fault = f"is quantized in a way that no installed format reads ({method})"
    return refuse(_UNKNOWN, source.path, fault, _offer(source, failures))


def _method(source: Source) -> str | None:
    """The keys that name the source's quantization, with their values, if it has a config for one."""
    if not (config := quantization_config(source)):
        return None
    details = config["quantization"] if isinstance(config.get("quantization"), dict) else config
    keys = ("quant_method", "format", "quant_algo", "bits")
    return ", ".join(f"{key} {details[key]!r}" for key in keys if details.get(key)) or "no quant_method"


def _offer(source: Source, failures: list[str]) -> str:
    advice = installed.install_hint_for_config(quantization_config(source))
    listed = f"The installed formats are {', '.join(installed.formats())}."
    return " ".join([advice or "Start from the unquantized model.", listed, *installed.problems(), *failures])
