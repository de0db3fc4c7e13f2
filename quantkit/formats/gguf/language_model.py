"""Separate a multimodal model's language model from its other parts, whatever the wrapper calls them."""

import re
from dataclasses import replace

from quantkit.architectures.config import language_settings, model_type
from quantkit.architectures.embeddings import find_embedding, has_lm_class
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.architectures.reference import compare_with_transformers
from quantkit.architectures.roles import HEADS, is_mtp_tensor, tower_of
from quantkit.architectures.towers import TOWERS
from quantkit.core.checkpoint import Checkpoint, Weight
from quantkit.core.errors import CheckpointError
from quantkit.core.names import without_wrappers
from quantkit.formats.gguf.slots import Assignment, assign_weights

_EMBEDDING = "embed_tokens.weight"
# transformers saves some language models' layers under the name that their vision tower's layers have.
_LAYERS = re.compile(r"^(blocks|encoder\.layers)\.")


def _is_other_wrapper(checkpoint: Checkpoint) -> bool:
    """Whether the language model is nested in a model that no record describes."""
    config = checkpoint.config
    return language_settings(config) is not config and model_type(config) not in TOWERS


def split_language_model(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Weight]]:
    """Return the checkpoint with only the language model's weights, and the other weights."""
    embedding, root = find_embedding(checkpoint.weights), ""
    if _is_other_wrapper(checkpoint) and embedding and embedding.name.endswith(_EMBEDDING):
        root = embedding.name.removesuffix(_EMBEDDING)
    # In a model that does not generate text, a module outside the decoder may be what gives its result.
    own = {*root.split(".")} - {"model", ""} if has_lm_class(checkpoint.config) else set()
    text, others = {}, {}
    for name, weight in checkpoint.weights.items():
        is_outside = own and (own | HEADS).isdisjoint(name.split(".")[:3]) and not is_mtp_tensor(name, None)
        if tower_of(name) or is_outside:
            others[name] = weight
        else:
            name = _usual_name(name, root)
            text[name] = weight._replace(name=name)
    return replace(checkpoint, weights=text), others


def _usual_name(name: str, root: str) -> str:
    if root and name.startswith(root):
        usual = "model." + _LAYERS.sub("layers.", name.removeprefix(root))
    else:
        usual = re.sub(r"^.*\b(?=lm_head\.)", "", name) if root and not is_mtp_tensor(name, None) else name
    return name if without_wrappers(name) == without_wrappers(usual) else usual


def assign_language_model(whole: Checkpoint, text: Checkpoint, architecture: Architecture) -> Assignment:
    """Assign the weights of `text` to slots. If that fails for a sound model, do not blame its files."""
    try:
        return assign_weights(text, architecture)
    except CheckpointError as error:
        found = compare_with_transformers(whole) if _is_other_wrapper(whole) and not error.findings else None
        if not found or any((found.rejection, found.missing, found.mismatched, found.unexpected, found.foreign)):
            raise
        raise CheckpointError(
            f"The source is a sound {model_type(whole.config)} model, but its language model has other tensors than "
            f"llama.cpp's {architecture.name}, or other names for them: {str(error).partition(', ')[0]}. "
            "A safetensors format keeps the model as it is."
        ) from None
