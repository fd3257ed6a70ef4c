"""Make the losses and metrics of a transformers or TRL trainer ours.

TRL sets a forward of its own on the model, and gets all per-token values from one *fused call* of it. That
call is *served* from deferred logits, so no trainer's loss is copied. Any other call is an ordinary pass.
"""
