"""The streaming engine: a layout becomes tasks, and workers that make no decisions fill its byte ranges."""
