"""What the formats stored as Hugging Face folders share: reading, module selection and writing."""
