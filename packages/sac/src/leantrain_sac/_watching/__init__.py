"""Know the memory of a run while it trains, without the profiler and without resetting any statistic.

A *watch* counts the tensors of every operator in a *ledger*. *Residents* are the tensors that outlast a step,
and the *gauge* is what the device says of itself.
"""
