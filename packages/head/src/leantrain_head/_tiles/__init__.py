"""Do the arithmetic on one tile of logits, in Triton or in plain torch.

A *tile* is the logits of some tokens and some classes. It is *absorbed* into each token's running *summary*,
and overwritten with its *exponentials* or its gradient. The *engine* is the set of functions that do so on a
device.
"""
