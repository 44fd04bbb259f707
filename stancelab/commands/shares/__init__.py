"""The steps of `prevalence`: the predictions, the gold sample, the result and its methods paragraph."""
