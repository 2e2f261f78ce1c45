"""One file for each family, named after its `general.architecture`. Its `describe` gives the model from the keys."""
