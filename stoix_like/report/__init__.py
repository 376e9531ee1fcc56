"""Turns runs and sweeps into scores, statistics, diagnoses, figures and an HTML page."""
