"""Refuse keys that change what a file's weights mean, and that quantkit would otherwise ignore."""

import re
from collections.abc import Collection, Iterator

from quantkit.architectures.gguf.architecture import MTP_COUNT, Architecture
from quantkit.core.errors import Finding, refuse
from quantkit.io.containers.gguf import Header, Metadata

_DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.", "quantkit.")
_TRANSFORMED = re.compile(r"hadamard|rotation|rotated|permut|transform(?!er)", re.IGNORECASE)
# llama.cpp's converter writes these for any architecture whose config has them, or the reader handles them for all.
_COMMON = re.compile(
    rf"{MTP_COUNT}|vocab_size|pooling_type|(embedding|feed_forward|context)_length|classifier\.output_labels"
    r"|expert_(count|used_count|group_count|group_used_count|gating_func)"
    r"|attention\.(causal|head_count(_kv)?|(key|value)_length|layer_norm(_rms)?_epsilon|rope_pattern)"
    r"|rope\.(dimension_(count|sections)|freq_base(_swa)?|scale_linear)"
    r"|rope\.scaling\.(type|factor|attn_factor|original_context_length|finetuned|yarn_\w+)"
)


def check_weights_are_plain(header: Header, origin: str) -> None:
    """Refuse a file whose weights are stored in another basis, as `prism.hadamard.*` says of rotated ones."""
    for key, value in header.metadata.items():
        names_tensors = isinstance(value.data, list) and bool(value.data) and str(value.data[0]) in header.tensors
        if not key.startswith(_DESCRIPTIVE) and (names_tensors or _TRANSFORMED.search(key)):
            fault = f"has the key {key:.80}, so its weights need a transform that quantkit does not apply"
            raise refuse("unknown-key", origin, fault, "Convert from the original model.")


def check_architecture_keys(
    metadata: Metadata, architecture: Architecture, written: Collection[str]
) -> Iterator[Finding]:
    """Report the keys under the architecture's name that are neither among `written` nor otherwise known."""
    prefix, known = f"{architecture.name}.", {*written, *architecture.other_keys.split()}
    for key, value in metadata.items():
        name = key.removeprefix(prefix)
        if name != key and value.data and name not in known and not _COMMON.fullmatch(name):
            message = f"quantkit does not know the key {key:.80}, which may change what the model computes."
            yield Finding("unknown-key", key, message, "Convert from the original model, or upgrade quantkit.")
