"""Text to tokens and back, by llama.cpp's library."""
