"""Errors for a source that is not a convertible model, which say what the source is and what to do."""

import re
from collections.abc import Collection

from quantkit.core.errors import CheckpointError, refuse
from quantkit.io.files import CONFIG
from quantkit.io.inventory import Inventory

PROJECTOR = r"mmproj.*\.gguf$"
_LOW_RANK = re.compile(r"\.lora_(embedding_)?(a|b|up|down)(\.|$)", re.IGNORECASE)
_UNSUPPORTED = {
    PROJECTOR: ("a multimodal projector (mmproj)", "Fetch the language model's GGUF file."),
    r"imatrix.*\.gguf$": ("an importance matrix", "Give it to --imatrix, and name the model as the source."),
    r"\.(pt|pth|ckpt)$": (
        "a PyTorch checkpoint outside the Hugging Face layout",
        "Fetch the Hugging Face release, or run the model's conversion script from transformers.",
    ),
    r"\.(h5|tflite)$": ("TensorFlow weights", "Fetch the safetensors or PyTorch release."),
    r"\.msgpack$": ("Flax weights", "Fetch the safetensors or PyTorch release."),
    r"\.onnx(_data)?$|^openvino.*\.bin$": ("an ONNX or OpenVINO model", "Fetch the model that it was exported from."),
    r"^(training_args|optimizer|scheduler).*\.bin$": ("a trainer's state", "Name the model's folder."),
}


def adapter_error(subject: object) -> CheckpointError:
    remedy = (
        "`quantkit convert` merges a PEFT adapter whose folder has adapter_config.json and adapter_model.safetensors. "
        "Merge any other with its own tool, such as llama-export-lora."
    )
    return refuse("adapter", subject, "is a LoRA or other adapter, not a model", remedy)


def is_adapter(tensors: Collection[str]) -> bool:
    """Whether most tensors are LoRA factors, and some lack their base weight. Full models can hold factors too."""
    modules = [name[: match.start()] for name in tensors if "lora_" in name and (match := _LOW_RANK.search(name))]
    lacks_base = (
        f"{module}.weight" not in tensors and f"{module}.base_layer.weight" not in tensors for module in modules
    )
    return 2 * len(modules) > len(tensors) and any(lacks_base)


def unsupported_kind(name: str) -> tuple[str, str] | None:
    """Recognize an unsupported file by its name, and return (what it is, the remedy)."""
    return next((kind for pattern, kind in _UNSUPPORTED.items() if re.search(pattern, name, re.IGNORECASE)), None)


def unsupported_file_error(file: object) -> CheckpointError:
    if kind := unsupported_kind(str(file).rpartition("/")[2]):
        return refuse("no-weights", file, f"is {kind[0]}, which quantkit does not convert", kind[1])
    return refuse("unknown-format", file, "is not a .safetensors, .bin or GGUF file", "Name a checkpoint's folder.")


def no_weights_error(subject: object, inventory: Inventory, is_hub_id: bool = False) -> CheckpointError:
    """Build the error for a folder or hub repository in which no format found weights."""
    others = [each.name for each in inventory.ignored]
    if any(name.startswith("adapter_") for name in others):
        return adapter_error(subject)
    known = [(name, kind) for name in others if (kind := unsupported_kind(name))]
    if known:
        name, (what, remedy) = known[0]
        contents = f"{name}, which is {what}"
    elif folders := [name for name in others if name.endswith("/")]:
        contents = f"subfolders that have some: {', '.join(folders[:5])}"
        remedy = f"Fetch one and name its path: hf download {subject} --include '{folders[0]}*'"
        remedy = remedy if is_hub_id else f"Name one, such as {subject}/{folders[0]}."
    elif others:
        contents, remedy = others[0], "If that file is the model, name it as the source."
    elif inventory.has_config or inventory.left_behind:
        first = CONFIG if inventory.has_config else inventory.left_behind[0].name
        contents, remedy = f"files such as {first}", "Fetch the model's .safetensors files too."
    else:
        return refuse("no-weights", subject, "is empty", "Name the folder that holds the model.")
    return refuse("no-weights", subject, f"holds no weights that quantkit reads, only {contents}", remedy)
