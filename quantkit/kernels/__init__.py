"""Compute kernels. Each subpackage has CPU and Triton code for one job, and picks between them by device."""
