"""One module or package for each command, with its arguments and its report."""
