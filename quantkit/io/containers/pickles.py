"""A safe pickle reader that returns plain data. It imports nothing that the pickle names, and calls nothing.

`pickle.Unpickler` is unsafe even with restricted globals: it allocates whatever a length or memo index asks for, sets
attributes on arbitrary objects, and overflows the C stack on a key of nested tuples.
"""

import pickletools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from quantkit.core import limits
from quantkit.core.errors import refuse

ORDERED_DICT, BYTES_IO = "collections.OrderedDict", "_io.BytesIO"
_STRINGS = {"BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"}
_LITERALS = {"INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NONE", *_STRINGS}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(frozen=True)
class Call:
    """A call that a real unpickler would have made."""

    name: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Reference:
    """A persistent id: a reference to data stored outside the pickle, such as a tensor's storage."""

    id: Any


class Pickle:
    """Reads one pickle from a stream. Raises ValueError if it is malformed."""

    def __init__(self, stream: Any, allowed: Collection[str], subject: object) -> None:
        self.references: list[Reference] = []
        self._allowed, self._subject = allowed, subject
        self._stack: list[Any] = []
        self._metastack: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._steps = 0
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self._count_steps(1)
                self._step(opcode.name, argument)
            self.value = self._stack.pop()
        except LookupError:
            raise ValueError("it uses an undefined value") from None

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        limits.PICKLE_STEPS.check(self._steps, self._subject)

    def _step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "MARK":
                self._metastack.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                items = self._pop_to_mark() if opcode.endswith("S") else self._pop(1 if opcode == "APPEND" else 2)
                if type(self._stack[-1]) is not (dict if opcode.startswith("SET") else list):
                    raise ValueError(f"{opcode} has the wrong target")
                _add(self._stack[-1], items)
            case "BUILD":  # harmless on a state dict or a buffer, but on a tensor it would replace the data
                match self._pop(2)[0]:
                    case (dict() | Call("_io.BytesIO")) as target:
                        self._stack.append(target)
                    case _:
                        raise ValueError("it sets the state of an object")
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._make_value(opcode, argument)  # may replace self._stack
                self._stack.append(value)

    def _make_value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _TUPLES:
            return tuple(self._pop(_TUPLES[opcode]))
        match opcode:
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "GLOBAL" | "INST":
                found = self._global(*argument.split(" ", 1))
                if opcode == "GLOBAL":
                    return found
            case "STACK_GLOBAL":
                return self._global(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                return self._call(*self._pop(2))
            case "BINPERSID":
                self.references.append(Reference(self._stack.pop()))
                return self.references[-1]
        raise ValueError(f"it has the instruction {opcode}, which torch.save does not write")

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._metastack.pop()
        return items

    def _global(self, module: object, name: object) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a global has no name")
        if (full := f"{module}.{name}") not in self._allowed:
            fault = f"names {full[:200]}, which is not part of a plain state dict, and loading it could run code"
            remedy = "If you trust the file, load it with torch and save its tensors as safetensors."
            raise refuse("unsafe-pickle", self._subject, fault, remedy)
        return Global(full)

    def _call(self, function: object, arguments: object) -> Any:
        if not (isinstance(function, Global) and isinstance(arguments, tuple)):
            raise ValueError("it calls something that is not a function")
        if function.name != ORDERED_DICT:
            return Call(function.name, arguments)
        pairs = arguments[0] if arguments else []  # Python 2 passes the items, and Python 3 sets them afterwards
        if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError("a dictionary is malformed")
        self._count_steps(len(pairs))
        return _add({}, [each for pair in pairs for each in pair])


def _add(target: Any, items: list[Any]) -> Any:
    if isinstance(target, list):
        target.extend(items)
    else:  # hash only strings, since a crafted key of another type can take arbitrarily long
        keys = (key if isinstance(key, str) else None for key in items[::2])
        target.update(zip(keys, items[1::2], strict=True))
    return target
