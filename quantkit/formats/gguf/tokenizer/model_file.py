"""tokenizer.model: the few fields of SentencePiece's protobuf message that decide ids."""

import struct
from typing import Any

from quantkit.architectures.side_files import MODEL_FILE
from quantkit.core.checkpoint import Json
from quantkit.core.errors import CheckpointError
from quantkit.formats.gguf.tokenizer.spm import normalizer_steps
from quantkit.formats.gguf.tokenizer.vocabulary import CONTROL, MATCHED_WHOLE, NORMAL, UNKNOWN, Added, Tokenizer
from quantkit.io.containers.sentencepiece import PIECE, read_fields

# Field numbers, by message. A piece's types are numbered as GGUF's are.
_TRAINER, _NORMALIZER = 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_ROLE_IDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # the field and its default
_CHARACTER_MAP, _DUMMY_PREFIX, _REMOVE_EXTRA_SPACES = 2, 3, 4

_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}


def read_model_file(data: bytes) -> Tokenizer:
    try:
        return _describe(list(read_fields(data)))
    except (ValueError, TypeError, struct.error) as error:
        raise CheckpointError(
            f"{MODEL_FILE} is not a SentencePiece model: {error}. Fetch it again, or add the model's tokenizer.json."
        ) from None


def _describe(fields: list[tuple[int, Any]]) -> Tokenizer:
    pieces = [dict(read_fields(value)) for number, value in fields if number == PIECE]
    trainer, normalizer = (dict(read_fields(dict(fields).get(number, b""))) for number in (_TRAINER, _NORMALIZER))
    if not pieces or not trainer:
        raise ValueError("it has no pieces or no trainer settings")
    algorithm = _ALGORITHMS.get(trainer.get(_ALGORITHM, 1), "unknown")
    if algorithm != "BPE" or trainer.get(_SPACE_AS_SUFFIX):
        found = "BPE model with spaces at the ends of words" if algorithm == "BPE" else f"{algorithm} model"
        raise CheckpointError(
            f"{MODEL_FILE} holds a {found}, which llama.cpp would run differently. "
            "GGUF output needs byte-level BPE or SentencePiece BPE; choose another format."
        )
    texts = [str(piece.get(_TEXT, b""), "utf-8") for piece in pieces]
    types = [piece.get(_TYPE, NORMAL) for piece in pieces]
    normalizers: list[Json] = [{"type": "Precompiled"}] if normalizer.get(_CHARACTER_MAP) else []
    if normalizer.get(_REMOVE_EXTRA_SPACES, True):
        normalizers.append({"type": "remove_extra_whitespaces"})
    model: Json = {"byte_fallback": bool(trainer.get(_BYTE_FALLBACK))}
    for role, (number, default) in _ROLE_IDS.items():
        if 0 <= (id := trainer.get(number, default)) < len(texts):
            model[f"{role}_token"] = texts[id]
    return Tokenizer(
        MODEL_FILE,
        {text: id for id, text in enumerate(texts)},
        [],
        [Added(id, texts[id], type in (UNKNOWN, CONTROL)) for id, type in enumerate(types) if type in MATCHED_WHOLE],
        normalizers + normalizer_steps(bool(normalizer.get(_DUMMY_PREFIX, True))),
        [],
        model,
        scores=[struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces],
    )
