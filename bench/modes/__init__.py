"""One file for each thing that `manyslot bench` measures."""
