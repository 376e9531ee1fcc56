"""The command line: the only layer that knows Hydra and exit statuses."""
