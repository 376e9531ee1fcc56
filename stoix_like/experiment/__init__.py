"""A training run on the host, in three stages: `resolve`, `build` and `run`."""
