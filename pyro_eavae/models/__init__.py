"""The Pyro program and its parts: priors, guide families, likelihoods and networks."""
