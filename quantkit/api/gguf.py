"""What the hook `quantkit_gguf_architectures` needs. Import it inside the hook, so that only GGUF files pay for it."""

from quantkit.architectures.families.llama import Llama
from quantkit.architectures.gguf.architecture import Architecture, Key, Model, Slot

__all__ = ["Architecture", "Key", "Llama", "Model", "Slot"]
