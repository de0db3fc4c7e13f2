"""Tell whether a stored head is only a copy of the embedding."""

from collections.abc import Iterator
from pathlib import Path

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES, FLOATS
from quantkit.core.stored_tensor import StoredTensor
from quantkit.encodings.dense import is_dense
from quantkit.io.files import opened

_CHUNK_ELEMENTS = 1 << 22


def is_copy(head: Weight, embedding: Weight) -> bool:
    """Compare all the values, since training may have changed only the rows of a few new tokens."""
    if head.parts == embedding.parts:
        return True
    widen = head.encoding != embedding.encoding
    floats = all(is_dense(each) and each.encoding.value_dtype in FLOATS for each in (head, embedding))
    if head.shape != embedding.shape or (widen and not floats):
        return False
    return all(
        ours.strides == theirs.strides and all(map(bytes.__eq__, read_chunks(ours, widen), read_chunks(theirs, widen)))
        for ours, theirs in ((part, embedding.parts[key]) for key, part in head.parts.items())
    )


def read_chunks(tensor: StoredTensor, as_float32: bool) -> Iterator[bytes]:
    (start, stop), step = tensor.span, _CHUNK_ELEMENTS * DTYPES[tensor.dtype].itemsize
    with opened(Path(tensor.path)) as (file, _):
        file.seek(start)
        for position in range(start, stop, step):
            data = file.read(min(step, stop - position))
            yield _to_float32(data, tensor.dtype) if as_float32 else data


def _to_float32(data: bytes, dtype: str) -> bytes:
    import numpy as np

    if dtype == "BF16":
        return bytes((np.frombuffer(data, "<u2").astype("<u4") << 16).data)
    return np.frombuffer(data, "<f2").astype("<f4").tobytes() if dtype == "F16" else data
