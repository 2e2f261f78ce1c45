"""The layers that models are written in."""
