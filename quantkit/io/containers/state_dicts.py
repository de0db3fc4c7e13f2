"""From the pickle of a state dict to views of the storages in its file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.core import limits
from quantkit.core.checkpoint import Omission
from quantkit.core.dtypes import DTYPES
from quantkit.core.errors import CheckpointError, damaged, refuse
from quantkit.core.limits import check_name, check_shape
from quantkit.core.stored_tensor import RESAVE, StoredTensor
from quantkit.io.containers.pickles import BYTES_IO, ORDERED_DICT, Call, Global, Reference

_STORAGES = {
    f"torch.{kind}Storage": dtype
    for kind, dtype in zip(
        "Bool Byte Char Short Int Long Half BFloat16 Float Double ComplexFloat storage.Untyped".split(),  # noqa: SIM905
        "BOOL U8 I8 I16 I32 I64 F16 BF16 F32 F64 C64 U8".split(),  # noqa: SIM905
        strict=True,
    )
}
_DTYPES = {f"torch.{each.torch_name}": dtype for dtype, each in DTYPES.items()}
_V1, _V2, _V3 = (f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_TENSORS = (_V1, _V2, _V3, *_PARAMETERS, _WITH_ATTRIBUTES)
_EXTRA_STATE = (BYTES_IO, "_codecs.encode", "torch.Size", "torch.device")
_BUILT_IN = [f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "bytes", "bytearray")]
GLOBALS = frozenset({ORDERED_DICT, *_STORAGES, *_DTYPES, *_TENSORS, *_CLASSES, *_EXTRA_STATE, *_BUILT_IN})


class Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


class StateDict(NamedTuple):
    tensors: dict[str, StoredTensor]
    others: list[Omission]


def unsound(path: Path, fault: str) -> CheckpointError:
    return damaged(path, "PyTorch file", fault)


def _are_counts(*values: object) -> bool:
    return all(type(each) is int and 0 <= each < 1 << 63 for each in values)


def storage_of(reference: object, path: Path) -> Storage:
    match reference:
        case Reference(("storage", Global(kind), str(key), _, count, *view)) if kind in _STORAGES and _are_counts(
            count
        ):
            if view not in ([], [None]):
                raise refuse("unknown-format", path, "holds views of storages, from before PyTorch 0.4", RESAVE)
            return Storage(key, _STORAGES[kind], count * DTYPES[_STORAGES[kind]].itemsize)
    raise unsound(path, "a storage is malformed")


def read_state(state: object, path: Path, locate: Callable[[Storage], int]) -> StateDict:
    """`locate` gives the offset of a storage's bytes, having checked that the file holds them all."""
    if not isinstance(state, dict) or None in state:
        raise refuse("no-weights", path, "holds no dictionary of named tensors", "Save the model's state_dict().")
    limits.TENSORS.check(len(state), path)
    found = StateDict({}, [])
    for name, value in state.items():
        check_name(name, path)
        if isinstance(value, Call) and value.name in _TENSORS:
            found.tensors[name] = _view(name, _unwrapped(value), path, locate)
        elif isinstance(value, dict) and not name.endswith("_extra_state") and any(map(_has_tensors, value.values())):
            fault = f"has its tensors nested under {name!r}, as in a checkpoint of a training run"
            raise refuse("unknown-format", path, fault, "Save the model's state_dict() alone.")
        else:
            found.others.append(Omission(name, "it is not a tensor"))
    return found


def _has_tensors(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, Call) and value.name in _TENSORS)


def _unwrapped(value: Any) -> Any:
    """The tensor of a parameter, less any attributes."""
    match value:
        case Call(name, (tensor, *_)) if name in _PARAMETERS:
            value = tensor
    match value:
        case Call(name, (Global(function), Global(), tuple(arguments), _)) if name == _WITH_ATTRIBUTES:
            return Call(function, arguments)
    return value


def _view(name: str, value: object, path: Path, locate: Callable[[Storage], int]) -> StoredTensor:
    match value:
        case Call(function, (reference, first, tuple(shape), tuple(steps), *rest)) if function in (_V1, _V2, _V3):
            storage, subject = storage_of(reference, path), f"{name} in {path}"
        case _:
            raise unsound(path, f"the entry of {name} is malformed")
    dtype, flags = storage.dtype, rest[2:]
    if function == _V3:
        named = flags.pop(0) if flags else None
        dtype = _DTYPES.get(named.name, "") if isinstance(named, Global) else ""
    limits.AXES.check(len(shape), subject)
    if not dtype or len(steps) != len(shape) or not _are_counts(first, *shape, *steps):
        raise unsound(path, f"the entry of {name} is malformed")
    check_shape(shape, subject)
    if any(any(each.values()) if isinstance(each, dict) else each for each in flags):
        raise refuse("unknown-format", name, f"in {path} is marked as negated or conjugated", RESAVE)

    start, itemsize = locate(storage), DTYPES[dtype].itemsize
    if 0 in shape:
        return StoredTensor(str(path), start, dtype, shape)
    steps = tuple(0 if size == 1 else step for size, step in zip(shape, steps, strict=True))
    last = first + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    if (last + 1) * itemsize > storage.nbytes:
        raise unsound(path, f"{name} reaches {(last + 1) * itemsize - storage.nbytes:,} bytes beyond its storage")
    tensor = StoredTensor(str(path), start, dtype, ()).view(first, shape, steps)
    if tensor.strides and len(shape) != 2:
        fault = f"in {path} is not contiguous, which quantkit reads only in a matrix, and this is {list(shape)}"
        raise refuse("unknown-format", name, fault, RESAVE)
    return tensor
