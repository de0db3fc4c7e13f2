"""What llama.cpp needs of a file beyond what reading it does. It converts no key's type and skips no byte."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

from quantkit.architectures.gguf import lookup
from quantkit.architectures.gguf.architecture import EMBEDDING
from quantkit.core.checkpoint import Checkpoint
from quantkit.core.errors import CheckpointError, Finding
from quantkit.formats.gguf import mixes
from quantkit.formats.gguf.repair import is_narrow_vector
from quantkit.formats.gguf.tokenizer import special
from quantkit.formats.gguf.tokenizer.splits import rule_name
from quantkit.formats.gguf.tokenizer.stops import missed_stops
from quantkit.formats.gguf.tokenizer.vocabulary import PREFIX
from quantkit.io.containers.gguf import ALIGNMENT, Header, Metadata, TensorInfo

_TOKENIZER_KINDS = {"token_type": "i32", "scores": "f32", **{f"{slot}_token_id": "u32" for slot in special.SLOTS}}
_SCALINGS = ("none", "linear", "yarn", "longrope")
_AGAIN = "Convert it again from the original model."


def check_file(checkpoint: Checkpoint) -> Iterator[Finding]:
    header = checkpoint.native
    assert isinstance(header, Header)
    repair = f"`quantkit convert SRC DST --to {checkpoint.format}` mends it and keeps the weights' bytes."
    if checkpoint.format.partition(":")[2] not in (*mixes.MIXES, *mixes.ALIASES):
        repair = _AGAIN
    yield from _keys(checkpoint, header.metadata, repair)
    yield from _tensors(header, repair)
    if (key := PREFIX + "model") not in header.metadata:
        message = f"{key} is missing, and llama.cpp loads no file without it."
        yield Finding("tokenizer-invalid", key, message, _AGAIN, repairable=PREFIX + "tokens" not in header.metadata)
    if PREFIX + "tokens" in header.metadata:
        yield from _tokenizer(header)
        for text, id, by_text in missed_stops(checkpoint, header.metadata):
            who = "llama.cpp knows it by its text, but runners that read the keys" if by_text else "llama.cpp"
            message = f"No key names {text} (id {id}) as a stop token, so {who} will not stop there."
            remedy = repair if PREFIX + "eom_token_id" not in header.metadata else "Pass it as a stop string."
            yield Finding("stop-token-missing", text, message, remedy, "warning", repairable=True)


def _keys(checkpoint: Checkpoint, metadata: Metadata, repair: str) -> Iterator[Finding]:
    architecture, _ = lookup.for_config(checkpoint.config, "The file")
    kinds = {key.gguf: key.kind for key in architecture.keys}
    with suppress(CheckpointError):  # about a setting that cannot be written, which does not make the file unsound
        kinds |= {key: value.kind for key, value in architecture.describe().keys.items()}
    for prefix, table in ((f"{architecture.name}.", kinds), (PREFIX, _TOKENIZER_KINDS)):
        for key, kind in ((prefix + key, kind) for key, kind in table.items()):
            if (
                (value := metadata.get(key))
                and value.kind != kind
                and (prefix == PREFIX or type(value.data) is not list)
            ):
                mended = prefix != PREFIX
                message = f"{key} is {value.kind}, and llama.cpp takes only {kind}."
                yield Finding("key-type", key, message, repair if mended else _AGAIN, repairable=mended)
    if (scaling := metadata.get(key := f"{architecture.name}.rope.scaling.type")) and scaling.data not in _SCALINGS:
        yield Finding("config-rejected", key, f"llama.cpp aborts on {key} = {scaling.data!s:.40}.", _AGAIN)


def _tensors(header: Header, repair: str) -> Iterator[Finding]:
    files: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, tensor in header.tensors.items():
        files[tensor.path][name] = tensor
        if is_narrow_vector(tensor):
            message = f"{name} is {tensor.type}, and llama.cpp computes with vectors only in F32."
            yield Finding("wrong-dtype", name, message, repair, repairable=True)
    alignment = said.data if (said := header.metadata.get("general.alignment")) else ALIGNMENT
    for tensors in files.values():
        position = min(tensor.offset for tensor in tensors.values())
        for name, tensor in tensors.items():
            if tensor.offset != position:
                message = f"{name} does not follow the tensor listed before it, as llama.cpp requires."
                yield Finding("tensor-order", name, message, repair, repairable=True)
                break
            position += tensor.nbytes + -tensor.nbytes % alignment


def _tokenizer(header: Header) -> Iterator[Finding]:
    values = {key.removeprefix(PREFIX): value.data for key, value in header.metadata.items()}
    texts, rows = values["tokens"], header.tensors[EMBEDDING].shape[0]
    if not isinstance(texts, list):
        return
    if len(texts) != rows:
        message = f"There are {len(texts):,} tokens and {rows:,} rows in {EMBEDDING}. llama.cpp needs one row for each."
        yield Finding("token-out-of-range" if len(texts) > rows else "wrong-shape", PREFIX + "tokens", message, _AGAIN)
    if len(known := set(texts)) < len(texts):
        [(text, _)] = Counter(texts).most_common(1)
        message = f"Two tokens have the text {text!r:.60}, on which llama.cpp aborts."
        yield Finding("tokenizer-invalid", PREFIX + "tokens", message, _AGAIN)
    if values.get("model") == "gpt2" and not values.get("pre"):
        message = f"{PREFIX}pre is missing, so llama.cpp splits text by a default rule and can give wrong ids."
        yield Finding("tokenizer-invalid", PREFIX + "pre", message, _AGAIN, "warning")
    elif values.get("model") == "gpt2" and not rule_name(pre := str(values["pre"])):
        message = (
            f"{PREFIX}pre is {pre!r:.60}, which quantkit does not know. llama.cpp refuses the file unless it does."
        )
        yield Finding("unknown-split-rule", PREFIX + "pre", message, "Try it in llama.cpp.", "warning")
    if special.is_phi3(name := str(values.get("general.name"))) and not known >= special.PHI3_TOKENS:
        message = f"llama.cpp takes the name {name!r:.60} for Phi-3, and fails to load without that model's tokens."
        yield Finding("tokenizer-invalid", "general.name", message, "Change general.name.")
