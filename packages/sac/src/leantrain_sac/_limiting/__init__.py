"""Keep a whole run within a budget, by choosing what to recompute for each batch.

A *pass* is one forward of the model, and a *call* one run of a block in it. Each call takes a *rung* of a
ladder of policies. A *step* is the passes that one backward ends. A few steps are *watched*, and leave
*observations*, from which the others are forecast.
"""
