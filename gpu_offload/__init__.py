"""Whatever llama.cpp runs for us: layers on a GPU, and the models that the native back end lacks."""
