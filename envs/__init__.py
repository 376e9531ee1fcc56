"""A thin adapter for each suite, and what they share. An adapter has the suite's name, and:

    make(name, kwargs) -> Environment | HostTask

This package is installed as `stoix_like.envs`, so that it cannot collide with a user's `envs`.
"""
