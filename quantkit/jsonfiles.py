"""JSON in and out, and the pydantic models that check it."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from quantkit.checkpoint import Checkpoint, Json
from quantkit.errors import CheckpointError

_Model = TypeVar("_Model", bound=BaseModel)


class Model(BaseModel):
    """Builds its validator on first use, so that a command pays only for the models it meets."""

    model_config = ConfigDict(defer_build=True, frozen=True)


class Config(Model):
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
        raise CheckpointError(f"{where} is not valid: {describe(error)}.") from None


def describe(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    findings = []
    for item in error.errors():
        key = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        found = "" if isinstance(item["input"], dict) else f" (found {item['input']!r})"
        findings.append(f"{key}: {message}{found}" if key else message)
    return "; ".join(findings)


def read_json(file: Path | bytes, name: str | None = None) -> Json:
    """The JSON object in a file, or in the content of the file called `name`."""
    try:
        data = json.loads(file if isinstance(file, bytes) else file.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {name or file!s}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{name or file!s} is not valid JSON: {error}. Mend or replace it.") from None
    if not isinstance(data, dict):
        raise CheckpointError(f"{name or file!s} should hold a JSON object. Mend or replace it.")
    return data


def side_json(checkpoint: Checkpoint, name: str) -> Json:
    """The JSON object in a side file, or an empty one if there is no such file."""
    return read_json(checkpoint.side_files[name], name) if name in checkpoint.side_files else {}


def dump_json(data: Json, indent: int | None = 2) -> bytes:
    return (json.dumps(data, indent=indent) + "\n").encode()
