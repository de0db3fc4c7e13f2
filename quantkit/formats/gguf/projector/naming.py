"""The name of a projector's file."""

import re
from pathlib import Path

PREFIX = "mmproj-"  # llama.cpp's tools, LM Studio and Ollama know a projector by this word in its name
KIND = "mmproj"


def projector_name(stem: str) -> str:
    return f"{PREFIX}{stem}.gguf"


def projector_beside(model: Path) -> Path:
    """Return the path of the projector that is written with a model's file, or with its parts."""
    return model.with_name(projector_name(re.sub(r"-\d{5}-of-\d{5}$", "", model.stem)))
