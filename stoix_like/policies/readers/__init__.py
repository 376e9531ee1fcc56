"""A reader for each kind of folder that can hold a policy."""
