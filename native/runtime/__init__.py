"""The table of operations, its workers, and the memory that it names."""
