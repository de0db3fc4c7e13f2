"""Collect the tensors of an output folder, then assign them to shards."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from quantkit.core.checkpoint import Checkpoint, Json, Weight
from quantkit.core.encoding import Encoding
from quantkit.core.errors import CheckpointError
from quantkit.core.layout import OutputFile, Transfer
from quantkit.core.names import natural_key
from quantkit.core.stored_tensor import Shape, StoredTensor
from quantkit.encodings.dense import VALUES, Dense
from quantkit.io.containers.safetensors import TensorSpec
from quantkit.io.containers.shards import lay_out_shards
from quantkit.io.files import CONFIG
from quantkit.io.json_files import dump_json

_SHARD_BYTES = 5 * 10**9
Fill = Callable[[Weight], Iterable[Transfer]]


class _Entry(NamedTuple):
    name: str
    shape: Shape
    encoding: Encoding
    tensors: Mapping[str, TensorSpec]
    fill: Fill


class FolderWriter:
    def __init__(self, framework: str = "pt") -> None:
        """`framework` is the `format` in the metadata of each safetensors file."""
        self._framework = framework
        self._entries: list[_Entry] = []
        self.tensors: dict[str, StoredTensor] = {}
        """Each tensor's place in the output, once `finish` has assigned it."""

    def add_encoded(
        self, source: Weight, encoding: Encoding, tensors: Mapping[str, TensorSpec], scale_group: str | None
    ) -> None:
        """Add a quantized matrix. Its parts are stored as `tensors`, which may drop or add axes of length 1."""

        def fill(target: Weight) -> list[Transfer]:
            parts = encoding.parts(source.matrix_shape)
            shaped = {key: tensor.reshaped(parts[key].shape) for key, tensor in target.parts.items()}
            return [Transfer(source, target._replace(parts=shaped), scale_group)]

        self._entries.append(_Entry(source.name, source.shape, encoding, tensors, fill))

    def add_dense(self, source: Weight, dtype: str) -> None:
        """Add an unquantized tensor of any rank, which is copied, cast or dequantized from `source`."""
        self.add_assembled(source.name, source.shape, dtype, lambda target: [Transfer(source, target)])

    def add_assembled(self, name: str, shape: Shape, dtype: str, fill: Fill) -> None:
        """Add an unquantized tensor. `fill` is called with its place in the output, and returns its transfers."""
        self.add_parts(name, shape, Dense(dtype), {VALUES: TensorSpec(name, dtype, shape)}, fill)

    def add_parts(
        self, name: str, shape: Shape, encoding: Encoding, tensors: Mapping[str, TensorSpec], fill: Fill
    ) -> None:
        """Add a weight in any encoding, whose parts are stored as `tensors`."""
        self._entries.append(_Entry(name, shape, encoding, tensors, fill))

    def finish(
        self, checkpoint: Checkpoint, config: Json, max_shard_bytes: int | None
    ) -> tuple[list[OutputFile], list[Transfer]]:
        # Sorted by name, so that the bytes do not depend on how the source was sharded.
        entries = sorted(self._entries, key=lambda entry: natural_key(entry.name))
        bundles = (list(entry.tensors.values()) for entry in entries)
        files, self.tensors = lay_out_shards(bundles, max_shard_bytes or _SHARD_BYTES, self._framework)
        transfers: list[Transfer] = []
        for entry in entries:
            parts = {key: self.tensors[spec.name] for key, spec in entry.tensors.items()}
            transfers += entry.fill(Weight(entry.name, entry.shape, entry.encoding, parts))
        files += [_side_file(name, content) for name, content in checkpoint.side_files.items()]
        return [*files, _side_file(CONFIG, dump_json(config))], transfers


def _side_file(name: str, content: Path | bytes) -> OutputFile:
    if isinstance(content, bytes):
        return OutputFile(name, len(content), content)
    if not content.is_file():
        raise CheckpointError(f"{content} is a broken link or not a regular file. Restore or remove it.")
    return OutputFile(name, content.stat().st_size, content)
