"""The built-in architectures."""

from quantkit.architectures.families.deepseek import DeepSeek2
from quantkit.architectures.families.gemma import Gemma2, Gemma3
from quantkit.architectures.families.gpt2 import Gpt2
from quantkit.architectures.families.llama import Llama
from quantkit.architectures.families.phi import Phi3
from quantkit.architectures.families.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe
from quantkit.architectures.families.qwen35 import Qwen35, Qwen35Moe
from quantkit.architectures.gguf.architecture import Architecture
from quantkit.core.hookspecs import API_VERSION, hookimpl

QUANTKIT_API = API_VERSION


@hookimpl
def quantkit_gguf_architectures() -> list[type[Architecture]]:
    return BUILT_IN


BUILT_IN: list[type[Architecture]] = [
    *(Llama, Qwen2, Qwen3, Qwen2Moe, Qwen3Moe, Qwen35, Qwen35Moe),
    *(Gemma2, Gemma3, Phi3, Gpt2, DeepSeek2),
]
