"""What a source is when it is not a model, and what to do about it."""

import re
from collections.abc import Collection

from quantkit.core.errors import CheckpointError, refuse
from quantkit.io.files import CONFIG
from quantkit.io.inventory import Inventory

_LOW_RANK = re.compile(r"\.lora_(embedding_)?(a|b|up|down)(\.|$)", re.IGNORECASE)
_OTHER_WEIGHTS = {
    r"mmproj.*\.gguf$": ("a multimodal projector (mmproj)", "Fetch the language model's GGUF file."),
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


def an_adapter(subject: object) -> CheckpointError:
    remedy = "Merge it into its base model (PEFT's merge_and_unload, or llama-export-lora), and name the result."
    return refuse("adapter", subject, "is a LoRA or other adapter, not a model", remedy)


def is_adapter(tensors: Collection[str]) -> bool:
    """Mostly low-rank factors, of weights that are not there. Some whole models hold such factors too."""
    modules = [name[: match.start()] for name in tensors if "lora_" in name and (match := _LOW_RANK.search(name))]
    alone = (f"{module}.weight" not in tensors and f"{module}.base_layer.weight" not in tensors for module in modules)
    return 2 * len(modules) > len(tensors) and any(alone)


def other_kind(name: str) -> tuple[str, str] | None:
    """What a file is by its name, and the way out, if that is known to be no source."""
    return next((kind for pattern, kind in _OTHER_WEIGHTS.items() if re.search(pattern, name, re.IGNORECASE)), None)


def not_a_checkpoint(file: object) -> CheckpointError:
    if kind := other_kind(str(file).rpartition("/")[2]):
        return refuse("no-weights", file, f"is {kind[0]}, which quantkit does not convert", kind[1])
    return refuse("unknown-format", file, "is not a .safetensors, .bin or GGUF file", "Name a checkpoint's folder.")


def no_weights(subject: object, inventory: Inventory, is_hub_id: bool = False) -> CheckpointError:
    """For a folder or hub repository in which no format found any."""
    others = [each.name for each in inventory.ignored]
    if any(name.startswith("adapter_") for name in others):
        return an_adapter(subject)
    known = [(name, kind) for name in others if (kind := other_kind(name))]
    if known:
        name, (what, remedy) = known[0]
        held = f"{name}, which is {what}"
    elif folders := [name for name in others if name.endswith("/")]:
        held = f"subfolders that have some: {', '.join(folders[:5])}"
        remedy = f"Fetch one and name its path: hf download {subject} --include '{folders[0]}*'"
        remedy = remedy if is_hub_id else f"Name one, such as {subject}/{folders[0]}."
    elif others:
        held, remedy = others[0], "If that file is the model, name it as the source."
    elif inventory.has_config or inventory.left_behind:
        first = CONFIG if inventory.has_config else inventory.left_behind[0].name
        held, remedy = f"files such as {first}", "Fetch the model's .safetensors files too."
    else:
        return refuse("no-weights", subject, "is empty", "Name the folder that holds the model.")
    return refuse("no-weights", subject, f"holds no weights that quantkit reads, only {held}", remedy)
