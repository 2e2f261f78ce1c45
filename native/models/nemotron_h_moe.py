"""Nemotron 3 with experts, whose keys `nemotron_h` reads too."""

from manyslot.native.models.nemotron_h import describe

__all__ = ["describe"]
