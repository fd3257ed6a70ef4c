"""Make the blocks of a model follow policies.

A *block* is a module that the user names, such as a transformer layer. Its *attachment* holds its policy, and
its `forward` goes to `_eager` or to `_compiled`.
"""
