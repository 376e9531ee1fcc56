"""The actor-critic network, its policy distributions and its running statistics."""
