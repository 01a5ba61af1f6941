"""Inference for any Pyro model and guide. Nothing here knows the EA-VAE."""
