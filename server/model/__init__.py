"""Finds the model, then chooses and builds its back end."""
