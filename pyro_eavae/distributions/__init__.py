"""Distributions that Pyro lacks, and questions that can be put to any distribution."""
