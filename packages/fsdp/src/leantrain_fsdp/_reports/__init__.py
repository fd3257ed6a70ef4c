"""Show what a sharded step does.

A *step report* counts the graphs, checkpoints and collectives of a real step. A *dry run* gives one, and the
peak memory, for any number of ranks.
"""
