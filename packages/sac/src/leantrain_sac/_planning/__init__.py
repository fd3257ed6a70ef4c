"""Find the fastest policies within a memory budget.

A *profile* is one measured step with every block recomputed, which is the *floor*. From it the *step model*
predicts memory and time under other policies. A *plan* is the solver's choice, once a real step has confirmed
it.
"""
