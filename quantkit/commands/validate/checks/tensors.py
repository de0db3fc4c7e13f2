"""The tensors against config.json: what is missing, misnamed, misshapen or left over."""

from collections.abc import Collection, Iterator, Mapping

from quantkit.architectures import shapes
from quantkit.architectures.config import integer, language_settings
from quantkit.architectures.embeddings import find_embedding, find_head, lacks_head
from quantkit.commands.validate.checks.layers import check_layers, compare, find_layers, layer_count, missing
from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.errors import Finding
from quantkit.io.inventory import CONFIG

NOT_A_MODEL = "not-a-model"

# What torch.compile, FSDP and activation checkpointing put at any depth, and DDP and PEFT around the whole model.
_INNER_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.")
_OUTER_WRAPPERS = ("module.", "base_model.model.")


def check_tensors(checkpoint: Checkpoint) -> Iterator[Finding]:
    config, weights = checkpoint.config, checkpoint.weights
    if not config:
        message = "There is no config.json, so no engine can load this as a model."
        yield Finding(NOT_A_MODEL, CONFIG, message, "Put the model's config.json beside the weights.")
        return
    yield from _wrappers(weights)
    embedding, head = find_embedding(weights), find_head(weights)
    known, settings = shapes.is_known(config, weights), language_settings(config)
    if shapes.is_known(config, ()) and (name := next((each for each in weights if ".base_layer." in each), None)):
        message = f"Names such as {name} are those of an adapter that was not merged, so no loader finds the tensors."
        yield Finding("wrapped-names", "base_layer.", message, "Call PEFT's merge_and_unload, and save the result.")
        return
    prefix, layers = find_layers(weights)
    count = layer_count(settings)
    whole = known and count and sum(number < count for number in layers) == count
    if not (embedding or head or whole) and (shapes.is_known(config, ()) or lacks_head(config, weights)):
        message = "There is neither an embedding nor a head, so this is only a part of the model in config.json."
        yield Finding(NOT_A_MODEL, CONFIG, message, "To serve it, start from the whole model's folder.")
        return
    if lacks_head(config, weights):
        yield Finding(
            "missing-head",
            "lm_head.weight",
            "config.json does not tie the embeddings, yet there is no lm_head.weight: loaders would make one up.",
            "Restore it, or set tie_word_embeddings to true if the model shares them.",
        )
    yield from check_layers(settings, prefix, layers, known)
    if known:
        yield from _final_norm(settings, prefix, weights)
        yield from _ends(settings, embedding, head)


def _wrappers(names: Collection[str]) -> Iterator[Finding]:
    found = [each for each in _INNER_WRAPPERS if any(each in name for name in names)]
    found += [each for each in _OUTER_WRAPPERS if all(name.startswith(each) for name in names)]
    for wrapper in found:
        if name := next((name for name in names if wrapper in name), None):
            message = f"Names such as {name} have {wrapper!r} from a training wrapper, so no loader finds the tensors."
            yield Finding("wrapped-names", wrapper, message, "Unwrap the model, and save it again.")


def _final_norm(settings: Json, prefix: str, weights: Mapping[str, Weight]) -> Iterator[Finding]:
    if norm := weights.get(expected := prefix.removesuffix("layers.") + "norm.weight"):
        yield from compare(norm, (integer(settings, "hidden_size"),))
    elif not any(f".{name}".endswith(".norm.weight") and not name.startswith(prefix) for name in weights):
        yield missing(expected, "which this model type always has")


def _ends(settings: Json, embedding: Weight | None, head: Weight | None) -> Iterator[Finding]:
    if embedding is None and not (head and settings.get("tie_word_embeddings")):
        yield missing("model.embed_tokens.weight", "and no tied head stands in for it")
    for weight in filter(None, (embedding, head)):
        yield from compare(weight, (integer(settings, "vocab_size"), integer(settings, "hidden_size")))


def check_rope(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Model cards say to add `rope_scaling` for long texts, and transformers then ignores the newer key."""
    settings = language_settings(checkpoint.config)
    scaling, parameters = settings.get("rope_scaling"), settings.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return
    if (theta := parameters.get("rope_theta")) and not (scaling.get("rope_theta") or settings.get("rope_theta")):
        message = f"config.json has rope_scaling, which hides rope_parameters, so the rope_theta of {theta} is lost."
        remedy = "Move the keys of rope_scaling into rope_parameters."
        yield Finding("invalid-config", "rope_scaling", message, remedy, "warning")
