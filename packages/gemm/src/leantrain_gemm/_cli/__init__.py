"""Provide the `leantrain-gemm` command.

Its *commands* tune *offline*, from the shapes that files name, and *convert* between our format and
TunableOp's.
"""
