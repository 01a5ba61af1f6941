"""Is the uncertainty the right size? Predictive checks, the audit against MCMC, and the comparison of runs."""
