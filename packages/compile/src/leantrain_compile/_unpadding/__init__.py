"""Run a transformers model on a batch's examples laid end to end, without their padding.

The *backbone* is the model without its head. It gets one row of tokens. The *bounds* say where each example
begins and the last ends, and reach attention in the place of the mask.
"""
