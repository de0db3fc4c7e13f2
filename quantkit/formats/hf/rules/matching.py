"""The rules by which engines match skip list entries against a module's name."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from quantkit.core.errors import Finding, refusal
from quantkit.formats.hf.rules.dialect import Matcher

_LITERAL = re.compile(r"[\w.]+")
_TIMEOUT_SECONDS = 1.0


def as_list(entries: object) -> list[str]:
    return [entry for entry in entries if isinstance(entry, str)] if isinstance(entries, list) else []


def any_of(*matchers: Matcher) -> Matcher:
    return lambda module: next(filter(None, (matcher(module) for matcher in matchers)), None)


def exact(entries: Iterable[str]) -> Matcher:
    return {entry: entry for entry in entries}.get


def dotted(entries: Iterable[str], start: bool = False, end: bool = False) -> Matcher:
    """Match an entry as a run of whole dotted components. `start` and `end` anchor it to the name's ends."""
    known = set(entries)

    def runs(parts: Sequence[str]) -> Iterator[str]:
        for first, last in combinations(range(len(parts) + 1), 2):
            if not (start and first) and not (end and last < len(parts)):
                yield ".".join(parts[first:last])

    return lambda module: next((run for run in runs(module.split(".")) if run in known), None)


def suffix(entries: Iterable[str]) -> Matcher:
    known = tuple(filter(None, entries))
    return lambda module: next(filter(module.endswith, known)) if module.endswith(known) else None


def substring_or_glob(entries: Iterable[str]) -> Matcher:
    known = list(filter(None, entries))
    globs = [entry for entry in known if "*" in entry]
    return any_of(
        lambda module: next((entry for entry in known if entry in module), None),
        lambda module: next((entry for entry in globs if fnmatch.fnmatchcase(module, entry)), None),
    )


def prefixed_regex(entries: Iterable[str]) -> Matcher:
    """Match each `re:` entry as a regular expression that is anchored at the start only."""
    return _regexes({entry: entry.removeprefix("re:") for entry in entries if entry.startswith("re:")})


def bare_regex(entries: Sequence[str]) -> Matcher:
    """Match each entry as a regular expression, from the start of the name to a dot or the end."""
    patterns = {entry: rf"(?:{entry})(?:\.|$)" for entry in entries if not _LITERAL.fullmatch(entry)}
    return any_of(dotted(entries, start=True), _regexes(patterns))


def _regexes(patterns: dict[str, str]) -> Matcher:
    if not patterns:
        return lambda module: None
    import regex  # unlike `re`, it has a timeout for catastrophic backtracking

    def invalid(entry: str, cause: object) -> Exception:
        message = f"the entry {entry!r} cannot be matched as a regular expression: {cause}."
        return refusal(Finding("invalid-pattern", entry, message, "Write full module names instead."))

    compiled = {}
    for entry, pattern in patterns.items():
        try:
            compiled[entry] = regex.compile(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            raise invalid(entry, error) from None

    def match(module: str) -> str | None:
        for entry, pattern in compiled.items():
            try:
                if pattern.match(module, timeout=_TIMEOUT_SECONDS):
                    return entry
            except TimeoutError:
                raise invalid(entry, "it takes too long") from None
        return None

    return match
