"""Redo the paper: the models to train, and the claims to judge."""
