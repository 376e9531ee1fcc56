"""From runs and sweeps to scores, statistics, diagnoses, figures and a page."""
