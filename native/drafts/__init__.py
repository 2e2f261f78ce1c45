"""Models that draft for the served one: an MTP head of its own family, or any smaller model."""
