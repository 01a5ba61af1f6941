"""Outlier scores for new images."""
