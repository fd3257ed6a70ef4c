"""A simulated accelerator for the tests: two devices named "sim", whose memory and kernels are the host's.

It has what a GPU has and a CPU lacks: streams, pinned memory, a caching allocator that can run out,
generators of its own, autocast, and a backward pass on another thread. It says nothing of a GPU's speed.

`python packages/simulated_device ARGUMENTS` runs `python ARGUMENTS` with it, as it does every process that
this starts. docs/contributing.md describes it.
"""
