"""Find the fastest correct kernel for a problem.

The *tuner* looks a problem up in its file, or starts a *trial*. A trial *checks* each candidate against
torch's result, and *races* those that pass.
"""
