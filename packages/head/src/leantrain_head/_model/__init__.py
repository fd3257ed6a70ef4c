"""Make an existing model use the chunked losses.

The *head* is the module that makes the logits. Its *projections* are the layers as wide as the vocabulary:
they return deferred logits, and the model's own code does the rest.
"""
