"""Constraints on an answer, enforced by llguidance."""
