"""Follow a policy under torch.compile.

While autograd traces a block, each node gets an *annotation* with its verdict. The *partition* then splits
the *joint graph* into forward and backward, by a minimum cut.
"""
