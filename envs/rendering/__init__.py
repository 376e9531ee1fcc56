"""Draws tasks for videos, without a display or OpenGL."""
