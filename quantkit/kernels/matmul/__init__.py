"""8-bit linear layers: quantizing activations, and the scaled matmul."""
