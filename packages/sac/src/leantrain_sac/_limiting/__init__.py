"""Keep a whole run within a budget, by solving for each batch as it comes.

The `controller` stands around the model and its blocks, and gives each device a `device_budget`. That picks a
forward pass's settings from the nearest profile in its `profile_cache`. A *step* is the forward passes that
one backward ends; `steps` profiles a few of them, and `drift` checks the others at little cost.
"""
