"""A benchmark as a graph of jobs: its file, its plan, its ledger and the engines that run it."""
