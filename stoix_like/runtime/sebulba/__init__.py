"""Sebulba, the runtime for other tasks: actor threads step them while the learner learns."""
