"""How a model maps to the tensors and metadata keys of a llama.cpp architecture."""
