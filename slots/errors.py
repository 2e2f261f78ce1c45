"""Errors whose message is written for the user: it names the cause and the cure."""


class RunnerLost(BaseException):
    """The runner's device has failed. No `except Exception` may catch this: the engine's process must end."""


class RequestError(Exception):
    """One request cannot be served as it stands. No other is affected."""
