"""Anakin, the runtime for tasks written in JAX: the environments step inside the learner."""
