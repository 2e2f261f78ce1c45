"""The matmul: its weight formats, their repacked layout, and its loops."""
