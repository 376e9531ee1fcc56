"""The command line. It is the only layer that knows about Hydra and exit statuses."""
