"""Run the part of a model that holds the blocks on one *group* of the batch's rows at a time.

A *holder* is any module around the blocks, such as a transformer's backbone. In groups it keeps only its
inputs and outputs, and backward runs each group again. What follows it, such as the loss, sees all rows.
"""
