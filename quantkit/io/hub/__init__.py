"""Checkpoints on the Hugging Face hub. huggingface_hub is imported only once one is named."""
