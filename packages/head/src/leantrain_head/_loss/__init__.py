"""Define the losses, and choose the path that computes each.

An *objective* is cross-entropy or log-probabilities. For a *linear head* it takes the fused path, and for any
other formula the chunked one.
"""
