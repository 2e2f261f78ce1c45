"""Matrix products of quantised weights."""
