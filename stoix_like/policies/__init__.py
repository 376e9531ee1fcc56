"""Trained policies: where they are found, and what can be done with them."""
