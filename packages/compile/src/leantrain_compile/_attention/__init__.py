"""Run causal attention in a C++ kernel of our own, in compiled fp32 graphs on an x86 CPU.

torch's kernel computes much of the masked half, leaves threads idle when key heads are few, and calls a BLAS
that is slow on some processors. The *swap* is the inductor pass that puts the *kernel* in its place.
"""
