"""Offer the kernels that compete with torch's own.

A *candidate* is a kernel with a name and a test of which problems it takes. The *registry* lists those of a
device: `cpu` on a CPU, `vendor` and `triton_gemm` on a GPU, and the user's.
"""
