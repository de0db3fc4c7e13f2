"""Read, write and validate GGUF files for llama.cpp."""
