"""What the hook `quantkit_gguf_architectures` needs. Import it inside the hook, so that only GGUF files pay for it."""

from quantkit.formats.gguf.architecture import Architecture, Key, Model, Slot
from quantkit.formats.gguf.architectures.llama import Llama

__all__ = ["Architecture", "Key", "Llama", "Model", "Slot"]
