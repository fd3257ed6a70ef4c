"""Let logits exist as a tensor without values, until a loss consumes them.

*Deferred logits* are that tensor, and their *source* holds their formula. A *rule* says what one torch
operation does to them. Without a rule they *fall back*: they are computed whole, with a warning.
"""
