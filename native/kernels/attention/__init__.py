"""Paged attention, and the layout of its keys and values."""
