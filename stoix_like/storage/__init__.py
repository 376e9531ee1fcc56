"""Reads and writes a run's files, on a disk or in a bucket, so that they survive a crash."""
