"""The types that every other folder shares: checkpoints, encodings, layouts, errors and limits."""
