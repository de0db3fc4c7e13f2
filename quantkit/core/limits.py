"""Limits on what quantkit reads or writes, each well above any real checkpoint. docs/limits.md lists them."""

from math import prod
from typing import NamedTuple

from quantkit.core.errors import CheckpointError, Finding, refusal, refuse
from quantkit.core.stored_tensor import Shape


class Limit(NamedTuple):
    max: int
    unit: str

    def check(self, found: int, subject: object) -> None:
        if found > self.max:
            raise self.refusal(subject, found)

    def refusal(self, subject: object, found: int | None = None) -> CheckpointError:
        count = f"{found:,}" if found is not None and found < 1 << 64 else "too many"
        message = f"{subject} needs {count} {self.unit}; the limit is {self.max:,}."
        remedy = "No real model comes near this limit: fetch or export the source again."
        return refusal(Finding("over-limit", str(subject), message, remedy))


SHARDS = Limit(50_000, "files of weights")  # GGUF counts its parts in 16 bits
TENSORS = Limit(1_000_000, "tensors")
NAME_BYTES = Limit(1_024, "bytes in a name")
AXES = Limit(8, "axes")
ELEMENTS = Limit(1 << 40, "elements in a tensor")
EMPTY_AXIS = Limit(100_000, "places on an axis of an empty tensor")  # takes no bytes, but loops run over it

SAFETENSORS_HEADER_BYTES = Limit(100_000_000, "bytes of safetensors header")  # the format's own limit
TEXT_BYTES = Limit(128_000_000, "bytes of text")
"""Applies to a JSON or tokenizer file, and to one GGUF value, which may embed such a file."""
JSON_DEPTH = Limit(64, "levels of JSON nesting")

PICKLE_BYTES = Limit(100_000_000, "bytes of pickle or zip directory")
PICKLE_STEPS = Limit(10_000_000, "pickle instructions")  # a tensor takes about 30

GGUF_HEADER_BYTES = Limit(256_000_000, "bytes of GGUF header")
GGUF_KEYS = Limit(65_536, "GGUF keys")
GGUF_ITEMS = Limit(10_000_000, "items in all GGUF arrays")
GGUF_AXES = Limit(4, "axes in GGUF")  # this limit and the next two are llama.cpp's
GGUF_LAYERS = Limit(512, "layers in GGUF")
GGUF_EXPERTS = Limit(1_024, "experts in GGUF")
GGUF_TOKENS = Limit(2_000_000, "tokens in GGUF")
GGUF_ROTARY = Limit(8_192, "rotary dimensions in GGUF")


def check_name(name: str, file: object) -> None:
    try:
        NAME_BYTES.check(len(name.encode()), file)
    except UnicodeEncodeError:
        raise refuse("damaged-file", file, f"has a tensor whose name is not Unicode: {name[:100]!a}") from None


def check_shape(shape: Shape, subject: str) -> None:
    AXES.check(len(shape), subject)
    if 0 in shape:
        EMPTY_AXIS.check(max(shape), subject)
    ELEMENTS.check(prod(size or 1 for size in shape), subject)
