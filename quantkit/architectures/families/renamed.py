"""Families whose modules vLLM or SGLang looks up in the skip list under other names than the checkpoint's."""

import re

from quantkit.architectures.record import Family, Quirks
from quantkit.core.engines import SGLANG, VLLM


def _granite(engine: str, name: str, layers: int) -> str:
    return name.replace(".mamba.", ".mixer.")


def _falcon(engine: str, name: str, layers: int) -> str:
    if engine == SGLANG:
        return name.replace(".mamba.", ".mixer.").replace(".feed_forward.", ".mlp.")
    # vLLM numbers the Mamba mixers as further layers.
    name = re.sub(r"layers\.(\d{1,9})\.mamba\.", lambda match: f"{layers + int(match[1])}.mixer.", name)
    return name.replace(".self_attn.", ".")


def _gemma(engine: str, name: str, layers: int) -> str:
    return re.sub(r"(?<=\d)\.experts\b", ".moe.experts", name) if engine == SGLANG else name


def _lfm(engine: str, name: str, layers: int) -> str:
    return name.replace(".conv.", ".short_conv.") if engine == VLLM else name


class RenamedInServers(Family):
    quirks = {
        "granitemoehybrid": Quirks(server_name=_granite),
        "falcon_h1": Quirks(server_name=_falcon),
        "gemma4": Quirks(server_name=_gemma),
        "lfm2": Quirks(server_name=_lfm),
    }
