"""Reading and writing JSON, and validating configs with pydantic."""

import gc
import json
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError, model_validator

from quantkit.core import limits
from quantkit.core.checkpoint import Json
from quantkit.core.errors import refuse
from quantkit.core.reports import FrozenModel
from quantkit.io.files import read_whole

_Model = TypeVar("_Model", bound=BaseModel)
_FIX = "Fix or replace it."


class Config(FrozenModel):
    """A config written by another tool: unknown keys are ignored, and null means absent."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


def parse_config(model: type[_Model], data: object, where: str) -> _Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise refuse("invalid-config", where, f"is not valid: {describe_errors(error)}", _FIX) from None


def describe_errors(error: ValidationError) -> str:
    """Format pydantic's errors on one line."""
    problems = []
    for item in error.errors():
        key = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        found = "" if isinstance(item["input"], dict) else f" (found {item['input']!r})"
        problems.append(f"{key}: {message}{found}" if key else message)
    return "; ".join(problems)


def read_json(file: Path | bytes, name: str | None = None) -> Json:
    """Parse a JSON object from a path, or from bytes. `name` is what error messages call the file."""
    return cast(Json, _read(file, name or file, dict))


def read_json_list(file: Path | bytes, name: str | None = None) -> list[Any]:
    return cast(list[Any], _read(file, name or file, list))


def _read(file: Path | bytes, subject: object, kind: type) -> object:
    try:
        data = parse_json(read_whole(file), subject)
    except ValueError as error:
        raise refuse("invalid-json", subject, f"is not valid JSON: {error}", _FIX) from None
    if not isinstance(data, kind):
        raise refuse("invalid-json", subject, f"should hold a JSON {'object' if kind is dict else 'array'}", _FIX)
    return data


def parse_json(content: bytes, subject: object) -> Any:
    """Parse like `json.loads`, but refuse JSON that nests deeper than the limit."""
    try:
        data = json.loads(content)
    except RecursionError:
        raise limits.JSON_DEPTH.refusal(subject) from None
    level = [data]
    for _ in range(limits.JSON_DEPTH.max + 1):
        level = gc.get_referents(*level)  # the members of every list and dict, ten times faster than a loop
    if level:
        raise limits.JSON_DEPTH.refusal(subject)
    return data


def dump_json(data: Json | list[Any], indent: int | None = 2) -> bytes:
    content = (json.dumps(data, indent=indent) + "\n").encode()
    limits.TEXT_BYTES.check(len(content), "A JSON file of the output")
    return content
