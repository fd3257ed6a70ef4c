"""Fit one batch into a budget, and keep the answer as a plan that has been measured and can be saved."""
