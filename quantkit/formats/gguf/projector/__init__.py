"""The projector (mmproj): the second GGUF file of a vision-language model, which holds its vision tower."""
