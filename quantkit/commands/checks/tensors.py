"""Check the tensors against config.json, and report any that are missing, misnamed, misshapen or left over."""

from collections.abc import Collection, Iterator, Mapping

from quantkit.architectures.config import language_settings
from quantkit.architectures.embeddings import find_embedding, find_head, lacks_head
from quantkit.architectures.record import Family
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.shapes import expected_tensors, has_shape_checks
from quantkit.architectures.side_files import has_own_code
from quantkit.architectures.slots import OUTPUT_NORM
from quantkit.commands.checks.layers import (
    MISSING_EVERYWHERE,
    check_layers,
    check_shape,
    find_layers,
    layer_count,
    missing,
)
from quantkit.commands.checks.reference import UNCHECKED, check_comparison
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import Finding
from quantkit.core.names import find_wrapper
from quantkit.io.files import CONFIG, MODULES

NOT_A_MODEL = "not-a-model"


def check_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Check against the family's record, and against transformers' model wherever the record leaves doubt."""
    config, weights = checkpoint.config, checkpoint.weights
    if not config:
        message = "There is no config.json, so no engine can load this as a model."
        yield Finding(NOT_A_MODEL, CONFIG, message, "Put the model's config.json beside the weights.")
        return
    if wrapped := list(_check_wrapped_names(weights)):
        yield from wrapped
        return
    embedding, head = find_embedding(weights), find_head(weights)
    expected, settings = expected_tensors(config, weights), language_settings(config)
    prefix, layers = find_layers(weights)
    count = layer_count(settings)
    whole = expected and count and sum(number < count for number in layers) == count
    if not (embedding or head or whole) and (has_shape_checks(config, ()) or lacks_head(config, weights)):
        message = "There is neither an embedding nor a head, so this is only a part of the model in config.json."
        yield Finding(NOT_A_MODEL, CONFIG, message, "To serve it, start from the whole model's folder.")
        return
    findings: list[Finding] = []
    if expected:
        findings += _check_head(checkpoint)
        findings += check_layers(settings, prefix, layers, expected)
        findings += _check_final_norm(expected.family, prefix, weights)
        findings += _check_embedding_and_head(expected.family, embedding, head)
    if has_own_code(checkpoint):  # it may have other parts in its layers, which the comparison below would show
        findings = [each._replace(severity="warning") if each.code == MISSING_EVERYWHERE else each for each in findings]
    if not any(each.severity == "error" for each in findings):
        if comparison := compare_with_transformers(checkpoint):
            findings += check_comparison(comparison, checkpoint)
        if not expected and (comparison is None or any(each.code == UNCHECKED for each in findings)):
            findings += [*_check_head(checkpoint), *check_layers(settings, prefix, layers, None)]
    yield from findings


def _check_head(checkpoint: Checkpoint) -> Iterator[Finding]:
    if lacks_head(checkpoint.config, checkpoint.weights) and MODULES not in checkpoint.side_files:
        yield Finding(
            "missing-head",
            "lm_head.weight",
            "config.json does not tie the embeddings, yet there is no lm_head.weight: loaders would make one up.",
            "Restore it, or set tie_word_embeddings to true if the model shares them.",
        )


def _check_wrapped_names(names: Collection[str]) -> Iterator[Finding]:
    if name := next((each for each in names if ".base_layer." in each), None):
        message = f"Names such as {name} come from an adapter that was not merged, so no loader finds the tensors."
        yield Finding("wrapped-names", "base_layer.", message, "Call PEFT's merge_and_unload, and save the result.")
    elif wrapper := find_wrapper(names):
        name = next(name for name in names if wrapper in name)
        message = f"Names such as {name} have {wrapper!r} from a training wrapper, so no loader finds the tensors."
        yield Finding("wrapped-names", wrapper, message, "Unwrap the model, and save it again.")


def _check_final_norm(family: Family, prefix: str, weights: Mapping[str, Weight]) -> Iterator[Finding]:
    for slot in (slot for slot in family.outer_slots(0) if slot.tensor == OUTPUT_NORM):
        if norm := weights.get(expected := prefix.removesuffix("layers.") + slot.name):
            yield from check_shape(norm, slot.shape)
        elif not any(f".{name}".endswith(f".{slot.name}") and not name.startswith(prefix) for name in weights):
            yield missing(expected, "which this model type always has")


def _check_embedding_and_head(family: Family, embedding: Weight | None, head: Weight | None) -> Iterator[Finding]:
    if embedding is None and not (head and family.config.get("tie_word_embeddings")):
        yield missing("model.embed_tokens.weight", "and there is no tied head to replace it")
    for weight in filter(None, (embedding, head)):
        yield from check_shape(weight, (family.config.count("vocab_size"), family.hidden))
