"""A run's settings: their schema, their presets, and the systems and tasks that they name."""
