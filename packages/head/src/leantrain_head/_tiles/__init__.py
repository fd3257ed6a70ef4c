"""Do the arithmetic on one tile of logits, in Triton or in plain torch.

A *tile* is the logits of some tokens and some classes. It is reduced to a *summary*, or overwritten with its
gradient. The *engine* is the set of functions that do so on a device.
"""
