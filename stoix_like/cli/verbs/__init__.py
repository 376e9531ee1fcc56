"""The verbs of `stoix-like`, each a module that is listed in `cli.tools.VERBS`.

A verb defines `PATHS`, its paths as the usage line shows them, and `Options`, a dataclass of its
keys. `run(paths, options, overrides)` does the work and returns what `json=true` prints, where
`overrides` has only the keys that the user gave. `show(result)` prints that result as text.
"""
