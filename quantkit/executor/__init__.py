"""The executor: cuts a layout into tasks, which stateless workers run to fill the byte ranges of the output."""
