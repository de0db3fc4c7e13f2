"""Damaged files of tensors. Most keep their sizes and offsets consistent, so that they pass the first checks."""

import io
import json
import os
import pickle
import pickletools
import re
import struct
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load_file

import quantkit
from quantkit.core.dtypes import DTYPES
from quantkit.io.containers.ggml_types import GGML_TYPES
from quantkit.io.containers.gguf import TensorInfo, Value, pack_value, padded, read_header
from quantkit.io.source import resolve
from tests.support import fuzz_mutations as mutate

INDEX = "model.safetensors.index.json"
CONFIGS = "config.json", "adapter_config.json"
SPARSE_BYTES = 1 << 36
KINDS = {"u8": 8, "i16": 15, "u32": 32, "i32": 31, "u64": 64, "f32": 0, "f64": 0, "bool": 1, "string": 0}  # bits


class Case(NamedTuple):
    folder: Path
    source: Path
    operation: Callable | None = None
    """What is tried, in place of all the operations on a damaged checkpoint."""


def planning(folder, source, to, **arguments):
    """A case that is a dry run with these arguments."""
    return Case(folder, source, partial(quantkit.convert, source, folder / "out", to, dry_run=True, **arguments))


def _write(path, head, size=0):
    """Tensors are never read, so they are left as a hole."""
    path.write_bytes(head)
    os.truncate(path, max(len(head), min(size, SPARSE_BYTES)))


def _damage(rng, head, size, fields=()):
    return mutate.raw(rng, head, fields), rng.choice([size, size, size - 1, size + 1, 0, SPARSE_BYTES])


def _change_tensors(rng, tensors, types):
    """`tensors` maps names to (type, shape)."""
    name = rng.choice(list(tensors))
    kind, shape = tensors[name]
    match rng.randrange(6):
        case 0 if len(tensors) > 1:
            del tensors[name]
        case 1:
            tensors[mutate.text(rng, name)] = tensors.pop(name)
        case 2:
            tensors[mutate.text(rng, name)] = kind, rng.choice([shape, (), (1,), mutate.shape(rng, shape)])
        case 3:
            tensors[name] = rng.choice(list(types)), shape
        case _:
            tensors[name] = kind, mutate.shape(rng, shape)


def _pairs(value):
    for key, member in value.items() if isinstance(value, dict) else ():
        yield key, member
        yield from _pairs(member)


def _read_folder(folder):
    shards = {}
    for file in sorted(folder.glob("*.safetensors")):
        data = file.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        shards[file.name] = {name: (each["dtype"], each["shape"]) for name, each in header.items() if "dtype" in each}
    return shards, {file.name: json.loads(file.read_bytes()) for file in sorted(folder.glob("*.json"))}


def _safetensors_header(tensors):
    ends = list(accumulate((prod(shape) * DTYPES[dtype].itemsize for dtype, shape in tensors.values()), initial=0))
    entries = zip(tensors.items(), ends, ends[1:], strict=False)
    header = {name: {"dtype": t, "shape": list(s), "data_offsets": [a, b]} for (name, (t, s)), a, b in entries}
    return {"__metadata__": {"format": "pt"}, **header}, ends[-1]


def safetensors(sound, kind="safetensors"):
    folders = [_read_folder(folder) for folder in sorted((sound / kind).iterdir())]
    known = [pair for _, files in folders for name in CONFIGS if name in files for pair in _pairs(files[name])]
    known += [(key, dict(known[:20])) for key in ("text_config", "added_tokens_decoder", "sparsity_config")]
    quantized = [each for each in folders if len(each[0]) > 1] or folders

    def make(folder, rng):
        shards, files = rng.choice(rng.choice([folders, quantized]))
        shards, files = {name: dict(each) for name, each in shards.items()}, dict(files)
        changes = [
            rng.choice(["tensor", "tensor", "config", "config", "side", "header", "bytes"]) for _ in mutate.some(rng)
        ]
        for _ in range(changes.count("tensor")):
            _change_tensors(rng, rng.choice(list(shards.values())), DTYPES)
        if INDEX in files:
            files[INDEX] = files[INDEX] | {"weight_map": {name: file for file in shards for name in shards[file]}}
        config = next(name for name in CONFIGS if name in files)
        for name in [config] * changes.count("config") + rng.choices(list(files), k=changes.count("side")):
            files[name] = mutate.tree(rng, files[name], known)
        contents = {name: (json.dumps(value).encode(), 0) for name, value in files.items()}
        for file, tensors in shards.items():
            header, nbytes = _safetensors_header(tensors)
            for _ in range(changes.count("header") * (rng.random() < 1 / len(shards))):
                header = mutate.tree(rng, header)
            text = json.dumps(header).encode()
            contents[file] = struct.pack("<Q", len(text)) + text, 8 + len(text) + nbytes
        for name in rng.choices([*contents, *shards, *shards], k=changes.count("bytes")):
            contents[name] = _damage(rng, *contents[name])
        for name, (head, size) in contents.items():
            if rng.random() > 0.005:
                _write(folder / name, head, size if size < SPARSE_BYTES or name in shards else 1 << 30)
        return Case(folder, folder if rng.random() < 0.95 else folder / rng.choice(list(shards)))

    return make


def mlx(sound):
    return safetensors(sound, "mlx")


def bitsandbytes(sound):
    """A 4-bit matrix is described by JSON in a tensor of bytes, so those tensors get their content."""
    damage = safetensors(sound, "bitsandbytes")
    file = sound / "bitsandbytes" / "nf4" / "model.safetensors"
    states = {name: each.tobytes() for name, each in load_file(file).items() if ".quant_state." in name}

    def make(folder, rng):
        case, broken = damage(folder, rng), rng.choice([*states, *[None] * len(states)])
        with suppress(quantkit.CheckpointError):
            for name, stored in resolve(folder).shards.tensors.items():
                if state := states.get(name):
                    state = json.dumps(mutate.tree(rng, json.loads(state))).encode() if name == broken else state
                    with open(stored.path, "r+b") as stream:
                        stream.seek(stored.offset)
                        stream.write(state.ljust(len(states[name]))[: stored.nbytes])
        return case

    return make


def adapter(sound):
    damage = safetensors(sound, "adapter")

    def make(folder, rng):
        damage(folder, rng)
        if rng.random() < 0.1:
            return planning(folder, folder, "bf16")
        return planning(folder, sound / "safetensors" / "mixtral", rng.choice(["bf16", "gguf:q8_0"]), lora=folder)

    return make


def _fit(kind, value):
    """The nearest thing to `value` that the type holds."""
    if kind == "string":
        return str(value).replace("\ud800", "\udcff")
    value = value if isinstance(value, int | float) else 0
    if kind[0] == "f":
        return float(value) if abs(value) < 3e38 else float("inf" if value == value else "nan")
    return value % (1 << KINDS.get(kind, 7)) if isinstance(value, int) else 1


def _change_keys(rng, keys, known):
    prefix, choice = str(keys.get("general.architecture", Value("", "")).data), rng.random()
    key = rng.choice([key for key in keys if key.startswith(rng.choice([prefix, prefix, "tokenizer", ""]))] or ["a"])
    if choice < 0.25:
        key, value = rng.choice(known)
        keys[key := key.replace("ARCH", prefix)] = value
    kind, data = keys.pop(key, Value("u32", 0))
    if choice < 0.1:
        keys[key] = Value(kind, data)
    elif choice < 0.9:
        if key.endswith(".json") and (key, Value(kind, data)) in known and rng.random() < 0.9:
            data = json.dumps(mutate.tree(rng, json.loads(data)))
        else:
            data = mutate.tree(rng, data)
        kind = rng.choice(list(KINDS)) if rng.random() < 0.15 else kind
        keys[key] = Value(kind, [_fit(kind, each) for each in data] if isinstance(data, list) else _fit(kind, data))


def _gguf_file(keys, tensors, data):
    """The header with the first bytes of data, the file's size, and where the header's fields begin."""

    def name(text):
        encoded = _fit("string", text).encode(errors="surrogateescape")
        return struct.pack("<Q", len(encoded)) + encoded

    fields, size = [b"GGUF", struct.pack("<I", 3), struct.pack("<Q", len(tensors)), struct.pack("<Q", len(keys))], 0
    for key, value in keys.items():
        packed = pack_value(value)
        fields += [name(key), packed[:4], packed[4:8], packed[8:]]
    for key, (kind, shape) in tensors.items():
        fields += [name(key), struct.pack("<I", len(shape)), *(struct.pack("<Q", n % 2**64) for n in shape[::-1])]
        fields += [struct.pack("<I", GGML_TYPES[kind].id), struct.pack("<Q", size % 2**64)]
        size += padded(TensorInfo(kind, shape).nbytes)
    head = b"".join(fields)
    return head.ljust(padded(len(head)), b"\0") + data, padded(len(head)) + size, list(accumulate(map(len, fields)))


def _read_gguf(file):
    keys, tensors = read_header(file)
    start = min(each.offset for each in tensors.values())
    return keys, {name: each[:2] for name, each in tensors.items()}, file.read_bytes()[start : start + 256]


def _damaged_gguf(rng, path, keys, tensors, data, known):
    keys, tensors = dict(keys), dict(tensors)
    changes = [rng.choice(["key", "key", "key", "key", "tensor", "tensor", "bytes", "data"]) for _ in mutate.some(rng)]
    for change in changes:
        if change == "key":
            _change_keys(rng, keys, known)
        elif change == "tensor":
            _change_tensors(rng, tensors, GGML_TYPES)
        elif change == "data":  # rope's vectors come first
            at = 4 * rng.randrange(16)
            data = data[:at] + struct.pack("<f", _fit("f32", rng.choice(mutate.REALS))) + data[at + 4 :]
    head, size, fields = _gguf_file(keys, tensors, data)
    for _ in range(changes.count("bytes")):
        head, size = _damage(rng, head, size, fields)
    _write(path, head, size)


def gguf(sound):
    files = [_read_gguf(file) for file in sorted((sound / "gguf").iterdir())]
    known = {re.sub(r"^(?!general|tokenizer|quantkit)\w+", "ARCH", k): v for keys, *_ in files for k, v in keys.items()}
    counts = ["split.count", "split.no", "general.alignment", "ARCH.nextn_predict_layers", "general.sampling.top_k"]
    texts = [(key, value) for keys, *_ in files for key, value in keys.items() if key.endswith("config.json")]
    known = [*known.items(), *texts, *((key, Value("u32", 2)) for key in counts)]
    known += [("general.architecture", keys["general.architecture"]) for keys, *_ in files]

    def make(folder, rng):
        keys, tensors, data = rng.choice(files)
        if rng.random() < 0.7:
            keys = {key: value for key, value in keys.items() if not key.startswith("quantkit.")}
        if rng.random() < 0.9:
            _damaged_gguf(rng, folder / "a.gguf", keys, tensors, data, known)
            return Case(folder, folder / "a.gguf")
        entries, broken = list(tensors.items()), rng.randrange(2)
        for index, part in enumerate([dict(entries[:9]), dict(entries[9:])]):
            split = {"split.no": index, "split.count": 2, "split.tensors.count": len(entries)}
            own = ({} if index else keys) | {key: Value("u32", value) for key, value in split.items()}
            path = folder / f"a-0000{index + 1}-of-00002.gguf"
            if index == broken:
                _damaged_gguf(rng, path, own, part, data, known)
            else:
                _write(path, *_gguf_file(own, part, data)[:2])
        return Case(folder, folder)

    return make


def imatrix(sound):
    modern, legacy = _read_gguf(sound / "imatrix" / "imatrix.gguf"), (sound / "imatrix" / "imatrix.dat").read_bytes()
    names = re.finditer(rb"[\w.]+\.weight", legacy)
    fields = [0, *(at for name in names for at in (name.start() - 4, name.start(), name.end(), name.end() + 4))]

    def make(folder, rng):
        if rng.random() < 0.5:
            _damaged_gguf(rng, folder / "imatrix", *modern, [("general.alignment", Value("u32", 32))])
        else:
            content, size = legacy, 0
            for _ in mutate.some(rng):
                content, size = _damage(rng, content, 0, fields)
            _write(folder / "imatrix", content, size)
        return planning(folder, sound / "safetensors" / "mixtral", "gguf:q4_0", imatrix=folder / "imatrix")

    return make


def _instructions(stream):
    """The next pickle of the stream, cut into its instructions."""
    starts = [position for _, _, position in pickletools.genops(stream)]
    return [stream.getvalue()[start:end] for start, end in zip(starts, [*starts[1:], stream.tell()], strict=True)]


def _changed_pickle(rng, instructions):
    new = list(instructions)
    for _ in mutate.some(rng):
        numbers = [at for at, each in enumerate(new) if each[:1] in b"KMJ"]
        at = rng.choice(numbers) if numbers and rng.random() < 0.4 else rng.randrange(len(new) or 1)
        value = rng.choice([mutate.anything(rng), mutate.number(rng, 4), mutate.shape(rng, (8, 8))])
        constant = pickletools.optimize(pickle.dumps(value, 2))[2:-1]
        opcode = rng.choice(pickletools.opcodes).code.encode("latin-1")
        new[at : at + (rng.random() < 0.8)] = [rng.choice([constant, constant, opcode, rng.choice(instructions), b""])]
    return b"".join(new)


def bin(sound):
    archives = []
    for name in ("zip.bin", "protocol4.bin"):
        with zipfile.ZipFile(sound / "bin" / name) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        archives.append((members, _instructions(io.BytesIO(next(iter(members.values()))))))
    stream = io.BytesIO((sound / "bin" / "legacy.bin").read_bytes())
    pickles, data = [_instructions(stream) for _ in range(5)], stream.read()

    def make(folder, rng):
        choice, size = rng.random(), 0
        if choice < 0.25:
            broken = rng.choice([0, 1, 2, 3, 3, 3, 3, 4])
            parts = (_changed_pickle(rng, each) if at == broken else b"".join(each) for at, each in enumerate(pickles))
            content = b"".join(parts) + data
        elif choice < 0.7:
            members, instructions = rng.choice(archives)
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                for at, (name, member) in enumerate(members.items()):
                    archive.writestr(zipfile.ZipInfo(name), member if at else _changed_pickle(rng, instructions))
            content = buffer.getvalue()
        else:
            content = (sound / "bin" / rng.choice(["zip.bin", "zip.bin", "legacy.bin"])).read_bytes()
            fields = [match.start() + at for match in re.finditer(rb"PK[\1\3\5\6]", content) for at in range(4, 56, 2)]
            for _ in mutate.some(rng):
                content, size = _damage(rng, content, 0, fields)
        _write(folder / "pytorch_model.bin", content, size)
        (folder / "config.json").write_text('{"tie_word_embeddings": true}')
        return Case(folder, folder)

    return make


TARGETS = {each.__name__: each for each in (safetensors, gguf, imatrix, bin, mlx, bitsandbytes, adapter)}
