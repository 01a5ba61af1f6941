"""Restore noisy and damaged pictures with a model that is learned from them alone."""
