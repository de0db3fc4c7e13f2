"""Add a low-rank update to a matrix in float32: weights + scaling × left @ right.

A BLAS would sum in an order that depends on the matrix's height. These kernels always sum in the order of the ranks, so
a weight's value does not depend on the band that it is in.
"""
