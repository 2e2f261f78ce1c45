"""The kernels that only encoders use."""
