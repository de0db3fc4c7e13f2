"""Check what llama.cpp requires beyond quantkit's reader, such as exact key types and contiguous tensor data."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from quantkit.architectures.gguf import lookup
from quantkit.architectures.slots import EMBEDDING
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError, Finding
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.repair import is_half_vector
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.bpe import resolve_pre
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX
from quantkit.formats.gguf.unknown_keys import check_architecture_keys
from quantkit.io.containers.gguf import ALIGNMENT, Header, Metadata, TensorInfo

_TOKENIZER_TYPES = {"token_type": "i32", "scores": "f32", **{f"{role}_token_id": "u32" for role in special.ROLES}}
_ROPE_SCALINGS = ("none", "linear", "yarn", "longrope")
_RECONVERT = "Convert it again from the original model."


def check_file(checkpoint: Checkpoint) -> Iterator[Finding]:
    header = checkpoint.native
    assert isinstance(header, Header)
    repair = f"`quantkit convert SRC DST --to {checkpoint.format}` fixes it and keeps the weights' bytes."
    if checkpoint.format.partition(":")[2] not in (*mixes.MIXES, *mixes.ALIASES):
        repair = _RECONVERT
    yield from _check_keys(checkpoint, header.metadata, repair)
    yield from _check_tensors(header, repair)
    if (key := PREFIX + "model") not in header.metadata:
        message = f"{key} is missing, and llama.cpp loads no file without it."
        yield Finding(
            "tokenizer-invalid", key, message, _RECONVERT, repairable=PREFIX + "tokens" not in header.metadata
        )
    if PREFIX + "tokens" in header.metadata:
        yield from _check_tokenizer(header)
        for text, id, by_text in special.missing_stop_tokens(checkpoint, header.metadata):
            who = "llama.cpp knows it by its text, but runners that read the keys" if by_text else "llama.cpp"
            message = f"No key names {text} (id {id}) as a stop token, so {who} will not stop there."
            remedy = repair if PREFIX + "eom_token_id" not in header.metadata else "Pass it as a stop string."
            yield Finding("stop-token-missing", text, message, remedy, "warning", repairable=True)


def _check_keys(checkpoint: Checkpoint, metadata: Metadata, repair: str) -> Iterator[Finding]:
    architecture = lookup.for_config(checkpoint.config, "The file")
    kinds = {key.gguf: key.kind for key in architecture.keys}
    with suppress(CheckpointError):  # a setting that quantkit cannot write does not make the file invalid
        kinds |= {key: value.kind for key, value in architecture.describe().keys.items()}
        yield from check_architecture_keys(metadata, architecture, kinds)
    for prefix, table in ((f"{architecture.name}.", kinds), (PREFIX, _TOKENIZER_TYPES)):
        for key, kind in ((prefix + key, kind) for key, kind in table.items()):
            value, is_model_key = metadata.get(key), prefix != PREFIX
            if value and value.kind != kind and not (is_model_key and type(value.data) is list):
                message = f"{key} is {value.kind}, and llama.cpp takes only {kind}."
                yield Finding("key-type", key, message, repair if is_model_key else _RECONVERT, repairable=is_model_key)
    key = f"{architecture.name}.rope.scaling.type"
    if (scaling := metadata.get(key)) and scaling.data not in _ROPE_SCALINGS:
        yield Finding("config-rejected", key, f"llama.cpp aborts on {key} = {scaling.data!s:.40}.", _RECONVERT)


def _check_tensors(header: Header, repair: str) -> Iterator[Finding]:
    files: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, tensor in header.tensors.items():
        files[tensor.path][name] = tensor
        if is_half_vector(tensor):
            message = f"{name} is {tensor.type}, and llama.cpp needs every 1-D tensor in F32."
            yield Finding("wrong-dtype", name, message, repair, repairable=True)
    alignment = stated.data if (stated := header.metadata.get("general.alignment")) else ALIGNMENT
    for tensors in files.values():
        position = min(tensor.offset for tensor in tensors.values())
        for name, tensor in tensors.items():
            if tensor.offset != position:
                message = f"{name} does not follow the tensor listed before it, as llama.cpp requires."
                yield Finding("tensor-order", name, message, repair, repairable=True)
                break
            position += tensor.nbytes + -tensor.nbytes % alignment


def _check_tokenizer(header: Header) -> Iterator[Finding]:
    values = {key.removeprefix(PREFIX): value.data for key, value in header.metadata.items()}
    texts, rows = values["tokens"], header.tensors[EMBEDDING].shape[0]
    if not isinstance(texts, list):
        return
    if len(texts) != rows:
        message = f"There are {len(texts):,} tokens and {rows:,} rows in {EMBEDDING}. llama.cpp needs one row for each."
        yield Finding(
            "token-out-of-range" if len(texts) > rows else "wrong-shape", PREFIX + "tokens", message, _RECONVERT
        )
    if len(known := set(texts)) < len(texts):
        [(text, _)] = Counter(texts).most_common(1)
        message = f"Two tokens have the text {text!r:.60}, on which llama.cpp aborts."
        yield Finding("tokenizer-invalid", PREFIX + "tokens", message, _RECONVERT)
    if values.get("model") == "gpt2" and not values.get("pre"):
        message = f"{PREFIX}pre is missing, so llama.cpp uses its default pre-tokenizer and can give wrong ids."
        yield Finding("tokenizer-invalid", PREFIX + "pre", message, _RECONVERT, "warning")
    elif values.get("model") == "gpt2" and not resolve_pre(pre := str(values["pre"])):
        message = f"{PREFIX}pre is {pre!r:.60}, which quantkit does not know. llama.cpp may refuse to load it."
        yield Finding("unknown-split-rule", PREFIX + "pre", message, "Try it in llama.cpp.", "warning")
    if special.is_phi3(name := str(values.get("general.name"))) and not known >= special.PHI3_TOKENS:
        message = f"llama.cpp takes the name {name!r:.60} for Phi-3, and fails to load without that model's tokens."
        yield Finding("tokenizer-invalid", "general.name", message, "Change general.name.")
