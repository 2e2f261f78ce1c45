"""What the server knows of a request's API key. The key itself stays in the HTTP layer."""

from typing import Final, NamedTuple


class ApiKey(NamedTuple):
    """Keys with the same name are one user. A reload may change the limits of a name, but never its owner."""

    name: str  # for logs and metrics
    owner: int = 0  # scopes the prefix cache and the slots; 0 for every key with --api-keys-share
    most_requests: int | None = None  # running at once
    most_reply_tokens: int | None = None
    slot_folder: str = ""  # its own, within --slot-save-path


NO_KEY: Final = ApiKey("")
