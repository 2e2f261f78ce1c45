"""Speculative decoding: where drafted tokens come from, and how many of them a step should verify."""

MOST_DRAFT_TOKENS = 15
