"""The built-in formats. Each module registers through the `quantkit` entry-point group, as a plugin would."""
