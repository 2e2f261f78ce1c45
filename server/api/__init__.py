"""One file or folder for each dialect, and what they share. A dialect only translates."""
