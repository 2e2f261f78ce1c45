"""Turns Python descriptions of kernels into cached machine code for one CPU."""
