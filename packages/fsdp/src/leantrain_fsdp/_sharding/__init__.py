"""Shard a model, and train it.

A *unit* is a block whose parameters are gathered together; the *root* has all others. A *mode* is a way to
gather: two are *hooked* (torch's own FSDPs), and one is *traced* into the compiled graph.
"""
