"""One file for each verb: it computes through the packages below, and hands the results to `report`."""
