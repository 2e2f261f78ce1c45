"""What we need of ggml itself, below llama.cpp: its structures, its graphs and its threads."""
