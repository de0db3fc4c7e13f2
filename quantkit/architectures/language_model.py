"""The tensors of a checkpoint's language model, for a format that runs text only."""

from quantkit.architectures.embeddings import is_tied_when_loaded
from quantkit.architectures.experts import separate_experts
from quantkit.architectures.roles import mtp_tensors, tower_of
from quantkit.core.checkpoint import Checkpoint, Omission, Weight
from quantkit.core.names import without_wrappers

_HEAD = "lm_head.weight"


def language_model(checkpoint: Checkpoint) -> tuple[dict[str, Weight], list[Omission]]:
    """Return the weights by their names in a text-only causal model, and those that are left out.

    The weights keep their own names, and each expert is separate. Towers, multi-token prediction, old buffers and a
    tied head's copy are left out.
    """
    separate = separate_experts(checkpoint.weights)
    weights, dropped, mtp = {}, [], mtp_tensors(checkpoint.config, separate)
    for name, weight in separate.items():
        core = without_wrappers(name)
        reasons = {
            "only the language model is written": tower_of(name),
            "a layer for multi-token prediction": name in mtp,
            "a buffer that the model computes": name.endswith("rotary_emb.inv_freq"),
            "it is the embedding, tied to it": core == _HEAD and is_tied_when_loaded(checkpoint.config),
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            dropped.append(Omission(name, reason))
        else:
            weights[core if core.startswith("lm_head.") else f"model.{core}"] = weight
    return weights, dropped
