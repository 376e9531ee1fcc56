"""The verbs of `stoix-like`: the keys of each, and how its result is shown."""
