"""Checks a task once, before anything is compiled for it, and settles how a run reads it."""
