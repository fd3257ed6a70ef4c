"""Follow a policy in eager mode.

The *tape* records a block's operators in forward. Backward *replays* those whose results were dropped. A
*value* is the content of one storage between two writes.
"""
