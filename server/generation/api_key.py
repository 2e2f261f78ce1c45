"""What the server knows of a request's API key. The key itself stays in the HTTP layer."""

import ipaddress
from typing import Final, NamedTuple


class ApiKey(NamedTuple):
    """Keys with the same name are one user. A reload may change the limits of a name, but never its owner."""

    name: str  # for logs and metrics
    owner: int = 0  # scopes the prefix cache and the slots; 0 for every key with --api-keys-share
    most_requests: int | None = None  # running at once
    most_reply_tokens: int | None = None
    slot_folder: str = ""  # its own, within --slot-save-path


NO_KEY: Final = ApiKey("")


def client_name(key: ApiKey, peer: str) -> str:
    """Without keys, an address stands for one. A host can take any number of IPv6 addresses from its /64."""
    if key.name or ":" not in peer:
        return key.name or peer
    address = ipaddress.IPv6Address(peer)
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
