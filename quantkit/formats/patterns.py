"""Match the patterns of `--skip`, `--include` and `-o types` against the names of modules and tensors."""

import fnmatch
import re
from collections.abc import Collection, Iterable

from quantkit.core.checkpoint import Weight
from quantkit.core.errors import CheckpointError, UsageError
from quantkit.core.names import closest

_RULE = re.compile(r"\s*(.+?)[=:]([\w-]+)\s*(?:,|$)")


def parse_rules(text: str | None) -> list[tuple[str, str]]:
    """Split the option `types` into (pattern, type) pairs. Raises a `ValueError`, as pydantic's validators do."""
    if text is not None and (not text or _RULE.sub("", text)):
        raise ValueError("should be PATTERN=TYPE, with commas between several")
    return _RULE.findall(text or "")


def match_skips(patterns: Iterable[str], weights: Collection[Weight], flag: str = "--skip") -> set[str]:
    """Return the names of the weights that the patterns match. Refuse a pattern that matches nothing.

    A name or glob matches a run of whole dotted components. A `re:` pattern matches anywhere in the module's or the
    tensor's name.
    """
    skipped: set[str] = set()
    for pattern in patterns:
        search = compile_pattern(pattern, flag).search
        matched = {weight.name for weight in weights if search(weight.module) or search(weight.name)}
        if not matched and not search("lm_head"):  # a tied head is a module with no tensor
            known = {part for weight in weights for part in (weight.module, *weight.module.split("."))}
            guess = "".join(f" Did you mean {name}?" for name in closest(pattern, known))
            guess = f" Give each name a {flag} of its own." if "," in pattern else guess
            raise CheckpointError(
                f"{flag} {pattern!r} matches no module.{guess} `quantkit inspect --tensors` lists them."
            )
        skipped |= matched
    return skipped


def compile_pattern(pattern: str, flag: str = "--skip") -> re.Pattern[str]:
    if not pattern.startswith("re:"):
        glob = fnmatch.translate(pattern).removesuffix(r"\Z").removesuffix(r"\z")
        return re.compile(rf"(?:^|\.){glob}(?:\.|$)")
    try:
        return re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise UsageError(f"{flag} {pattern!r} is not a valid regular expression: {error}.") from None
