"""The tasks: a table of suites, a thin adapter for each, their cameras, and Minari's datasets.

This package is installed as `stoix_like.envs`, so that it cannot collide with a user's `envs`.
"""
