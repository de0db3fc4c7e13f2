"""The compressed-tensors dialect, shared by `ct-fp8`, `int8` and plugins."""
