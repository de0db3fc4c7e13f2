"""The names that the hook `quantkit_gguf_architectures` needs. Import them inside the hook, to keep start-up quick."""

from quantkit.architectures.families.llama import Llama
from quantkit.architectures.gguf.architecture import Architecture, Key
from quantkit.architectures.record import Model
from quantkit.architectures.slots import Slot

__all__ = ["Architecture", "Key", "Llama", "Model", "Slot"]
