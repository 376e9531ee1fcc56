"""Runs a benchmark as a graph of jobs: its settings, plan, ledger, scheduler and engines."""
