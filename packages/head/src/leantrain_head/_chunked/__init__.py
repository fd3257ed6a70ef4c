"""Compute anything row-wise of any logits, a few tokens at a time.

A *formula* says how logits follow from per-token inputs. A *chunk* is the whole rows of some tokens. This
path serves the heads and losses that the fused one does not, and evaluates each chunk again in backward.
"""
