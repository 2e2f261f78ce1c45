"""The machine as data: topology, placement and memory."""
