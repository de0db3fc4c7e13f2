"""Reading, writing and validating compressed-tensors folders, for `ct-fp8`, `int8` and plugins."""
