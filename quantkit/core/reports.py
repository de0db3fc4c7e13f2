"""The base class of reports and options, and the parts that several reports share."""

from collections.abc import Iterable, Iterator

from pydantic import BaseModel, ConfigDict

from quantkit.core.checkpoint import Omission
from quantkit.core.names import by_reason, some_of


class FrozenModel(BaseModel):
    """A frozen pydantic model that builds its validator on first use, which keeps start-up fast."""

    model_config = ConfigDict(defer_build=True, frozen=True)


class Omitted(FrozenModel):
    name: str
    reason: str


def omitted(omissions: Iterable[Omission]) -> list[Omitted]:
    return [Omitted(name=name, reason=reason) for name, reason in omissions]


def warn_of_dropped(dropped: Iterable[Omission], verb: str) -> Iterator[str]:
    return (f"{verb} {some_of(names)}: {reason}." for reason, names in by_reason(dropped).items())
