"""The parts of a layer through which a token learns of earlier ones."""
