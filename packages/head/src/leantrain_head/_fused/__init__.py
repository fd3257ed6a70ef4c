"""Compute the loss of one linear head and its gradients, without ever holding all logits.

A *sweep* projects one tile at a time, and keeps for backward as many as it has *room* for. Its *operands* are
the hidden states, the weight, the bias and the targets.
"""
