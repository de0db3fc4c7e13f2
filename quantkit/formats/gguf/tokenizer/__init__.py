"""Conversion between Hugging Face tokenizer files and the `tokenizer.*` keys of a GGUF file."""
