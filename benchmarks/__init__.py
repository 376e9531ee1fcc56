"""Measurements, one command each. They write their raw results to `benchmarks/results/`."""
