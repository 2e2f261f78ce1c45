"""The error of a start that fails. It imports nothing, so that every layer above `slots` can afford it."""


class StartupError(Exception):
    """The server cannot start. Its message names the cause and the cure, and is printed as one line."""
