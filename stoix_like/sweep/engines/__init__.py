"""Engines run jobs on this machine, on Ray or on Slurm. They know nothing of the graph."""
