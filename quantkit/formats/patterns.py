"""Match the patterns of `--skip`, `--include` and `-o types` against the names of modules and tensors.

A name or glob matches a run of whole dotted components. A `re:` pattern matches anywhere in a name.
"""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping

from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.names import closest

_HEAD = "lm_head"
_RULE = re.compile(r"\s*(.+?)[=:]([\w-]+)\s*(?:,|$)")


def parse_rules(text: str | None) -> list[tuple[str, str]]:
    """Split the option `types` into (pattern, type) pairs. Raises a `ValueError`, as pydantic's validators do."""
    if text is not None and (not text or _RULE.sub("", text)):
        raise ValueError("should be PATTERN=TYPE, with commas between several")
    return _RULE.findall(text or "")


def match_patterns(patterns: Iterable[str], weights: Collection[Weight], flag: str = "--skip") -> set[str]:
    """Return the names of the weights that the patterns match. Refuse a pattern that matches nothing."""
    names = {weight.name: (weight.module, weight.name) for weight in weights}
    found: set[str] = set()
    for pattern in patterns:
        matched = _matches(pattern, names, flag)
        if not matched and not _compile(pattern, flag).search(_HEAD):  # a tied head is a module with no tensor
            advice = f"{_guess(pattern, names, flag)} `quantkit inspect --tensors` lists them."
            raise CheckpointError(f"{flag} {pattern!r} matches no module.{advice}")
        found.update(matched)
    return found


def resolve_rules(
    rules: Iterable[tuple[str, str]], names: Mapping[str, Collection[str]], flag: str = "-o types"
) -> dict[str, str]:
    """Give each unit the type of the last (pattern, type) rule that matches it. Refuse a rule that matches none.

    `names` has the units that the format can quantize, each with the names by which a pattern may match it.
    """
    types: dict[str, str] = {}
    for pattern, type in rules:
        if not (matched := _matches(pattern, names, flag)):
            is_head = any(map(_compile(pattern, flag).search, (_HEAD, "output.weight")))
            advice = " If the head is tied, name the embedding." if is_head else _guess(pattern, names, flag)
            raise CheckpointError(f"{flag} {pattern!r} matches no module that this format quantizes.{advice}")
        types |= dict.fromkeys(matched, type)
    return types


def _matches(pattern: str, names: Mapping[str, Collection[str]], flag: str) -> list[str]:
    search = _compile(pattern, flag).search
    return [key for key, spellings in names.items() if any(map(search, spellings))]


def _guess(pattern: str, names: Mapping[str, Collection[str]], flag: str) -> str:
    if "," in pattern:
        return f" Give each name a {flag} of its own."
    modules = {name.removesuffix(".weight") for spellings in names.values() for name in spellings}
    known = {part for module in modules for part in (module, *module.split("."))}
    return "".join(f" Did you mean {name}?" for name in closest(pattern, known))


def _compile(pattern: str, flag: str) -> re.Pattern[str]:
    if not pattern.startswith("re:"):
        glob = fnmatch.translate(pattern).removesuffix(r"\Z").removesuffix(r"\z")
        return re.compile(rf"(?:^|\.){glob}(?:\.|$)")
    try:
        return re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{flag} {pattern!r} is not a valid regular expression: {error}.") from None
