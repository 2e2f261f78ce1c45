"""Predicts what a model would do on a machine, from its header alone."""
