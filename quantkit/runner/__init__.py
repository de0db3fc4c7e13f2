"""Run any `Checkpoint` through transformers' model code, keeping the weights in their stored encodings."""
