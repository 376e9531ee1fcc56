"""A thin adapter for each suite. The module's name is the suite's, and it has one entry point:

    make(name, kwargs) -> Environment

This package is installed as `stoix_like.envs`, so that it cannot collide with a user's `envs`.
"""
