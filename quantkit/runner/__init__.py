"""Runs any `Checkpoint` in transformers' model definitions, with its weights as they are stored."""
