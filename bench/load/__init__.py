"""Starts servers, sends them requests and measures the replies."""
