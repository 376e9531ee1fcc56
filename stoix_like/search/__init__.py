"""Searches that improve on a policy by looking ahead. Each sees the world through one function."""
