"""Reading and building the headers of file containers. The executor reads and writes the tensor data."""
