"""One adapter for each suite. `registry.py` lists them, and imports each only when it is used."""
