"""Compute kernels. Each subpackage holds a reference implementation and the faster versions of it."""
