"""Saves, compares and shows results."""
