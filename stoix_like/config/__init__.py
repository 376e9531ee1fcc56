"""From what a user names and types to the settings of a run, its system and its task."""
