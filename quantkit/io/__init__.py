"""Finding and reading the files of a checkpoint, on disk or on the Hugging Face hub."""
