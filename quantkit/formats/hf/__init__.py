"""Shared code for formats stored as Hugging Face folders: reading, module selection, writing and validation."""
