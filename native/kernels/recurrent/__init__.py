"""The kernels of layers that keep a state of fixed size in place of KV."""
