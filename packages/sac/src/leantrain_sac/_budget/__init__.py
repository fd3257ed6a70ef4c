"""Find the fastest way to fit a step into so many bytes. `plan` and `limit_memory` both ask this folder.

The `recorder` turns a step into a `profile`. From that, the `cost_model` predicts the memory and the time of
each block under each setting that the `options` offer, and the `solver` picks one setting for each block.
Until there is a profile, the options go by a rough `estimate` from the batch's size.
"""
