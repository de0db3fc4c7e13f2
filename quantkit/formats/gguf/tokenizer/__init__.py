"""Tokenizers, between Hugging Face side files and GGUF metadata: `exporting` and `importing`."""
