"""Checkpoints on the Hugging Face hub. huggingface_hub is imported only when a hub id is used."""
