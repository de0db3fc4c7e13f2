"""File containers: headers in, headers out. Tensor data is the engine's business."""
