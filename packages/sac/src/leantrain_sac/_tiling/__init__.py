"""Run the parts of a block that treat each token alone on one *tile* of tokens at a time.

A *part* is a submodule that maps one tensor ``(..., width)`` to another, such as an MLP or a norm. To the
tape and to the compiler, a tiled part is one operator, whose backward computes each tile again. So are a
mixture's experts, in tiles of (token, expert) pairs, and eager attention, in tiles of queries.
"""
