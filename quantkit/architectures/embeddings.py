"""Whether the output head shares the embedding's weights."""

from quantkit.architectures.config import text_config
from quantkit.checkpoint import Checkpoint

_HEADS = ("head.weight", "output.weight", "embed_out.weight", "output_layer.weight")


def ties_embeddings(checkpoint: Checkpoint) -> bool:
    """What the config says. Where it is silent the model class decides, and a missing head shows how."""
    said = [each.get("tie_word_embeddings") for each in (checkpoint.config, text_config(checkpoint.config))]
    if said != [None, None]:
        return any(said)
    return not any(name.endswith(_HEADS) for name in checkpoint.weights)
