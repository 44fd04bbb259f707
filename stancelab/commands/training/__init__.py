"""The training that `train`, `ablate` and `run` share: its plan, its job, and the fit of each model."""
