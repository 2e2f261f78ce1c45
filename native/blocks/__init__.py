"""The steps that a model's formula is written in. Each adds operations to a table; none computes anything."""
