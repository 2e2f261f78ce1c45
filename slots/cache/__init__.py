"""The prefix cache: shared pages, and the snapshots that windows and recurrent layers need beside them."""
