"""Find out how much memory a run has allocated.

`peak` measures a step exactly, but takes over torch's profiler or the allocator's peak statistics to do so. A
running training job may use those itself, so `tracker` follows a step's tensors without them. `persistent`
counts what outlasts a step.
"""
