"""Suggest a format for a typo, or for the name that another tool gives it."""

import re
from collections.abc import Collection

from quantkit.core.names import closest

_OTHER_NAMES = {
    # The names of torch, vLLM and SGLang, llm-compressor's schemes, and what people call them.
    "bfloat16": ("bf16",),
    "float16 half": ("fp16",),
    "float32 float": ("fp32",),
    "f16": ("gguf:f16", "fp16"),
    "f32": ("gguf:f32", "fp32"),
    "fp8 float8 e4m3 fp8e4m3": ("ct-fp8", "fp8-block"),
    "fp8dynamic w8a8fp8 fbgemmfp8 modelopt": ("ct-fp8",),
    "compressedtensors": ("ct-fp8", "int8", "w4a16"),
    "w8a8 w8a8int8 smoothquant": ("int8",),
    "int4 awq awqmarlin gptq gptqmarlin marlin w4a16asym": ("w4a16",),
    "fp4": ("nvfp4", "mxfp4"),
    "nvfp4a16 modeloptfp4": ("nvfp4",),
    "mxfp4a16": ("mxfp4",),
    "4bit q4": ("gguf:q4_k_m", "w4a16", "mlx:q4"),
    "8bit q8": ("gguf:q8_0", "ct-fp8", "int8", "mlx:q8"),
    "mlx4bit": ("mlx:q4",),
    "mlx8bit": ("mlx:q8",),
    "guff ggml llamacpp ollama": ("gguf:q4_k_m", "gguf:q8_0"),
    "safetensors hf": ("bf16",),
}
_DYNAMIC_MIX = re.compile(r"\bud-|_k_xl\b|[4568]_k_l\b", re.IGNORECASE)


def _bare(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def suggest_format(typed: str, targets: Collection[str]) -> str | None:
    """Return a sentence that suggests what `--to typed` meant. `targets` are the installed formats, with variants."""
    if _DYNAMIC_MIX.search(typed):
        return "For a mix with more bits where they matter most, use --to gguf with --size."
    bare = _bare(typed)
    meant = (
        next((each for names, each in _OTHER_NAMES.items() if bare in names.split()), None)
        or [each for each in targets if _bare(each) == bare]
        or [each for each in targets if bare and _bare(each.partition(":")[2]) == bare]
        or closest(typed.strip().lower(), targets)
    )
    return f"Did you mean {' or '.join(meant)}?" if meant else None
