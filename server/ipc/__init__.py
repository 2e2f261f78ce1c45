"""The link between the server's process and the engine's."""
