"""Run a step on the meta device as another device would, and count what it would allocate there.

The step, the policies and the engine are the real ones. Only the choice of `kernels`, `autocast`, a few
values and the times are supplied here.
"""
