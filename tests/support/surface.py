"""Lists what a release promises to keep: `python -m tests.support.surface > tests/surface.txt`."""

import dataclasses
import inspect
import re
import typing

from pydantic import BaseModel

import quantkit
from quantkit import api, testing
from quantkit.api import gguf, simd
from quantkit.core import hookspecs
from tests import ROOT
from tests.support import manual

DOCUMENTED = {
    "Architecture": "shape_checks",
    "ArrayBand": "encoding shape parts decode",
    "Band": "encoding shape parts",
    "CacheOptions": "kv_cache",
    "CheckpointError": "findings",
    "CompressedFormat": "reads unloadable",
    "Conformance": "options",
    "Encoding": "label parts encode decode multiples needs_amax lattice reuse holds repack packing depends_on_device"
    " transcode transposed decodes_arrays decode_arrays encoding_speed encode_arrays",
    "Folder": "checkpoint modules peek take_weight",
    "FolderFormat": "scheme",
    "Format": "name summary options suffix engines detect open layout validate",
    "QualityError": "report",
    "QuantkitError": "code",
    "ReadConformance": "format max_error export make_model",
    "Request": "options_as",
    "Scheme": "request encoding quantization_config tensors obstacle static_scales carried_scales",
    "Statistics": "amax",
    "StoredTensor": "shape",
}
"""The members of public classes that the user docs show. No other member is promised."""
_MADE_BY_QUANTKIT = {
    "Architecture",
    "ArrayBand",
    "Band",
    "Loading",
    "Request",
    "Scope",
    "Selection",
    "Source",
    "Statistics",
}
"""Plugins receive these, so their constructors are private."""
_PRIVATE_FIELDS = {
    "Checkpoint": ["native", "module_activations"],
    "Layout": ["static_scales", "smoothing", "types"],
    "OutputFile": ["supersedes"],
    "Slot": ["transform", "optional", "experts", "pieces"],
    "StaticScale": ["kind"],
    "StoredTensor": ["strides"],
    "Transfer": ["importance"],
}
"""Constructor parameters that only quantkit itself may pass."""


def _calls(name, function, private=()):
    """A line with the positional parameters, and one for each that is given by keyword."""
    positional, keywords, by_keyword = [], [], False
    for each in inspect.signature(function).parameters.values():
        by_keyword |= each.name in private or each.kind == each.KEYWORD_ONLY
        if each.name not in ("self", *private):
            (keywords if by_keyword else positional).append(str(each.replace(annotation=each.empty)))
    return [f"{name}({', '.join(positional)})", *(f"{name}(..., {each})" for each in keywords)]


def _has_member(kind, name):
    assigned = inspect.isfunction(kind.__init__) and name in kind.__init__.__code__.co_names
    return assigned or any(name in vars(each) or name in inspect.get_annotations(each) for each in kind.__mro__)


def _class(name, kind, public):
    yield from (f"{name} extends {base.__name__}" for base in kind.__bases__ if base in public or base is UserWarning)
    has_constructor = dataclasses.is_dataclass(kind) or issubclass(kind, tuple) or "__init__" in vars(kind)
    if has_constructor and kind.__name__ not in _MADE_BY_QUANTKIT:
        yield from _calls(name, kind, _PRIVATE_FIELDS.get(kind.__name__, ()))
    else:
        yield name
    for member in sorted(each for each in DOCUMENTED.get(kind.__name__, "").split() if _has_member(kind, each)):
        value = getattr(kind, member, None)
        required = " (abstract)" if member in getattr(kind, "__abstractmethods__", ()) else ""
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        lines = _calls(f"{name}.{member}", value) if is_method else [f"{name}.{member}"]
        yield from (line + required for line in lines)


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
    yield from (f"{simd.__name__}.{name}" for name in simd.__all__)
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
    passed = re.findall(r'(?:Finding\(|refuse\(|(?:engine_findings)\([^"\n]*)\s*"([a-z-]+)"', source)
    return sorted({*passed, *(code for code in manual.finding_codes() if f'"{code}"' in source)})


def lines():
    return [*_command_line(), *_formats(), *(f"finding {code}" for code in finding_codes()), *_python()]


if __name__ == "__main__":
    print("\n".join(lines()))
