"""Metrics, intervals, significance tests, ensembles and prevalence, on arrays."""
