"""Shares slots, prompt time and pages among clients."""
