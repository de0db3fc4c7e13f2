"""Lists what a release promises to keep: `python -m tests.support.surface > tests/surface.txt`."""

import dataclasses
import inspect
import re
import typing

from pydantic import BaseModel

import quantkit
from quantkit import api, testing
from quantkit.api import gguf
from quantkit.architectures.gguf.settings import Settings
from quantkit.core import hookspecs
from quantkit.io.containers.shards import Shards
from tests import ROOT
from tests.support import manual

PRIVATE = {
    "Architecture": "describe describe_attention ignored_window norm_transform rebuild_attention rebuild_config"
    " require_full_heads rope rotary_size setting slots",
    "Arguments": "block codes",
    "Checkpoint": "calibrated_scales files is_quantized native",
    "Encoding": "amax part_rows matmul row_alignment stored_importance",
    "Folder": "read_rest source",
    "Format": "takes_imatrix",
    "Layout": "static_scales size smoothing",
    "Llama": "experts",
    "ReadConformance": "sample",
    "Request": "imatrix importance model_name",
    "Scheme": "family kv_scales wants_split_experts",
    "Scope": "among",
    "Selection": "groups prefix",
    "Slot": "pieces transform",
    "Source": "descriptions inventory mirror model_name name offline with_hub_paths",
    "StaticScale": "kind",
    "StoredTensor": "broadcast span steps strides view",
    "Transfer": "importance",
    "Weight": "at nbytes parameters rows",
}
"""The members of public classes that only quantkit itself may use."""
_MADE_BY_QUANTKIT = {"Architecture", "Loading", "Request", "Scope", "Selection", "Source"}
"""Their fields are public, but not their constructors."""
_HELD = {
    "quantkit.api.Source.shards": (Shards, ["tensors"]),
    "quantkit.api.gguf.Architecture.config": (Settings, ["count", "get", "real"]),
}
"""Public members whose class is private but for these members."""


def _calls(name, function, private=()):
    """A line with the positional parameters, and one for each that is given by keyword."""
    positional, keywords, by_keyword = [], [], False
    for each in inspect.signature(function).parameters.values():
        by_keyword |= each.name in private or each.kind == each.KEYWORD_ONLY
        if each.name not in ("self", *private):
            (keywords if by_keyword else positional).append(str(each.replace(annotation=each.empty)))
    return [f"{name}({', '.join(positional)})", *(f"{name}(..., {each})" for each in keywords)]


def _own_members(kind):
    names = {*vars(kind), *inspect.get_annotations(kind)}
    if inspect.isfunction(vars(kind).get("__init__")) and not dataclasses.is_dataclass(kind):
        names |= set(re.findall(r"self\.(\w+) =", inspect.getsource(kind.__init__)))
    inherited = {name for base in kind.__mro__[1:] for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names - inherited if name == "__contains__" or not name.startswith(("_", "test_")))


def _class(name, kind, public):
    private = PRIVATE.get(kind.__name__, "").split()
    assert set(private) <= set(_own_members(kind)), f"PRIVATE names a member that {name} lacks"
    yield from (f"{name} extends {base.__name__}" for base in kind.__bases__ if base in public or base is UserWarning)
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    if (is_record or "__init__" in vars(kind)) and kind.__name__ not in _MADE_BY_QUANTKIT:
        yield from _calls(name, kind, private if is_record else ())
        private += inspect.signature(kind).parameters if is_record else ()
    else:
        yield name
    for member in (each for each in _own_members(kind) if each not in private):
        yield from _member(name, kind, member)


def _member(owner, kind, member):
    name, value = f"{owner}.{member}", getattr(kind, member, None)
    required = " (abstract)" if member in getattr(kind, "__abstractmethods__", ()) else ""
    is_method = inspect.isfunction(value) or inspect.ismethod(value)
    yield from (line + required for line in (_calls(name, value) if is_method else [name]))
    held, members = _HELD.get(name, (None, ()))
    for each in (each for each in members if each in _own_members(held)):
        yield from _member(name, held, each)


def _json(name, kind):
    """Each key by its path, with its type. The classes of nested objects are private, so their keys stand for them."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for key, field in kind.model_fields.items():
            yield from _json(f"{name}.{key}", field.annotation)
    elif "quantkit." in (spelled := inspect.formatannotation(kind)):
        inner = typing.get_args(kind)[0]
        path = f"{name}[]" if typing.get_origin(kind) is list else name
        nullable = " | None" * (type(None) in typing.get_args(kind))
        yield from [f"json {path}: {inner.__name__}{nullable}"] if inner in reports() else _json(path, inner)
    else:
        yield f"json {name}: {spelled.replace('typing.', '')}"


def reports():
    return [getattr(quantkit, name) for name in quantkit.__all__ if name.endswith("Report")]


def _python():
    modules = quantkit, api, gguf, testing
    items = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    for name, item in items.items():
        if item in reports():
            yield name
            yield from _json(item.__name__, item)
        elif inspect.isclass(item):
            yield from _class(name, item, list(items.values()))
        else:
            yield from _calls(name, item) if inspect.isfunction(item) else [name]
    for name in (each for each in vars(hookspecs) if each.startswith("quantkit_")):
        yield from _calls(f"hook {name}", getattr(hookspecs, name))


def _command_line():
    for name, command in {"": manual.PROGRAM, **manual.PROGRAM.commands}.items():
        start = f"$ quantkit {name}".strip()
        yield manual.usage(start, command)
        for option in manual.options(command):
            value = "" if option.is_flag else " VALUE (required)" if option.required else " VALUE"
            yield from (f"{start} {flag}{value}" for flag in option.opts)


def _formats():
    for each in quantkit.formats():
        if each.package in ("quantkit", "quantkit-int4", "quantkit-microscaling"):
            yield from (f"{each.package} {'writes' if each.writable else 'reads'} {name}" for name in each.variants)
            yield from (f"{each.package} writes {each.name} -o {option.name}" for option in each.options)


def finding_codes():
    """Those that the source passes straight to a finding, and those of the manual's table that it spells anywhere."""
    files = [*ROOT.glob("quantkit/**/*.py"), *ROOT.glob("plugins/*/quantkit_*/*.py")]
    source = "".join(file.read_text("utf-8") for file in files)
    passed = re.findall(r'(?:Finding\(|refuse\(|(?:concerning|unfit)\([^"\n]*)\s*"([a-z-]+)"', source)
    return sorted({*passed, *(code for code in manual.finding_codes() if f'"{code}"' in source)})


def lines():
    return [*_command_line(), *_formats(), *(f"finding {code}" for code in finding_codes()), *_python()]


if __name__ == "__main__":
    print("\n".join(lines()))
