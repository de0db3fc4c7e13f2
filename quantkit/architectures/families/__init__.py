"""The built-in architectures."""

from quantkit.formats.gguf.architecture import Architecture
from quantkit.formats.gguf.architectures.deepseek import DeepSeek2
from quantkit.formats.gguf.architectures.gemma import Gemma2, Gemma3
from quantkit.formats.gguf.architectures.gpt2 import Gpt2
from quantkit.formats.gguf.architectures.llama import Llama
from quantkit.formats.gguf.architectures.phi import Phi3
from quantkit.formats.gguf.architectures.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe
from quantkit.formats.gguf.architectures.qwen35 import Qwen35, Qwen35Moe

BUILT_IN: list[type[Architecture]] = [
    *(Llama, Qwen2, Qwen3, Qwen2Moe, Qwen3Moe, Qwen35, Qwen35Moe),
    *(Gemma2, Gemma3, Phi3, Gpt2, DeepSeek2),
]
