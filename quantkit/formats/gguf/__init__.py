"""GGUF, as llama.cpp loads it."""
