"""Encoders, which read each input whole and in both directions, and keep nothing of it."""
