"""Quantizing against the inputs that each weight really gets. Only `corpus` can be imported without torch."""
