"""Is the uncertainty the right size? Predictive checks, reference posteriors and calibration."""
