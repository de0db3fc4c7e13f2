"""Memory for a batch of bands, laid out as their files are, so that neighbours are read or written at once."""

from collections.abc import Iterable, Iterator

import numpy as np

from quantkit.core.checkpoint import Weight
from quantkit.core.dtypes import DTYPES
from quantkit.core.encoding import ArrayBand
from quantkit.core.stored_tensor import StoredTensor
from quantkit.executor.band_checks import BandBytes
from quantkit.executor.direct_reads import Bytes, aligned_bytes

_ALIGNMENT = 64


class ArrayBuffer:
    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._places: dict[StoredTensor, slice] = {}

    def place(self, bands: Iterable[Weight]) -> None:
        """Allocate space for the parts of these bands. This invalidates the bands that were placed before."""
        self._places, position, end = {}, 0, None
        for part in sorted({part for band in bands for part in band.parts.values()}, key=lambda part: part[:2]):
            if (part.path, part.offset) != end or position % DTYPES[part.dtype].itemsize:
                position += -position % _ALIGNMENT
            size = part.nbytes
            self._places[part] = slice(position, position + size)
            position, end = position + size, (part.path, part.offset + size)
        if len(self._memory) < position:
            self._memory = aligned_bytes(position)

    def view(self, band: Weight) -> tuple[ArrayBand, BandBytes]:
        data = {key: self._memory[self._places[part]] for key, part in band.parts.items()}
        arrays = {
            key: np.ndarray(part.shape, DTYPES[part.dtype].numpy_name, data[key]) for key, part in band.parts.items()
        }
        return ArrayBand(band.encoding, band.matrix_shape, arrays), data

    def runs(self, parts: set[StoredTensor] | None = None) -> Iterator[tuple[StoredTensor, Bytes]]:
        """Yield all the parts, or those given, with their memory. Neighbours in a file are joined into one tensor."""
        joined: list[tuple[StoredTensor, int, int]] = []
        for part, place in self._places.items():
            if parts is not None and part not in parts:
                continue
            first, start, stop = joined[-1] if joined else (part, 0, -1)
            follows = (part.path, part.offset, place.start) == (first.path, first.offset + stop - start, stop)
            if follows and not (first.strides or part.strides):
                joined[-1] = first, start, place.stop
            else:
                joined.append((part, place.start, place.stop))
        for first, start, stop in joined:
            yield (
                first if first.strides else first._replace(dtype="U8", shape=(stop - start,)),
                self._memory[start:stop],
            )
