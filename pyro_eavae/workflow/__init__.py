"""Whole jobs: from a model, or from names and flags, to a saved run."""
