"""Tokenizers, between Hugging Face side files and GGUF metadata."""

from quantkit.formats.gguf.tokenizer.exporting import Exported, export_tokenizer
from quantkit.formats.gguf.tokenizer.importing import Imported, import_tokenizer
from quantkit.formats.gguf.tokenizer.special import safe_name

__all__ = ["Exported", "Imported", "export_tokenizer", "import_tokenizer", "safe_name"]
