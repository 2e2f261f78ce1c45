"""The open requests: their admission, and their answers as they grow."""
