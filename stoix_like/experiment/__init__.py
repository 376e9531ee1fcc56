"""A training run on the host: its plan, the outer loop, and what it shows and logs."""
