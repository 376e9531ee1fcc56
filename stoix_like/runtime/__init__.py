"""Compiled programs that run a system on devices. Nothing here names an algorithm."""
