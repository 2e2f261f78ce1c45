"""One repository of the Hugging Face hub: its listing, its files, and what the cache holds of them."""

import json
import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Final

import huggingface_hub
from huggingface_hub import constants, errors, get_session, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from manyslot.native.errors import StartupError
from manyslot.server.flags.variables import unwrapped

HUB_NAME: Final = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
# HF_HUB_ETAG_TIMEOUT may allow a slow mirror longer, once it has shown that it answers at all.
FIRST_ANSWER_SECONDS: Final = 15
LISTING: Final = "the listing"

log = logging.getLogger(__name__)


class HubError(StartupError):
    """The hub did not supply something, so an earlier download may stand in."""


class NotOfferedError(HubError):
    """The hub answers, but lacks a file or gives no listing."""


def _variable(name: str) -> str:
    return unwrapped(os.environ.get(name, ""))


class Repository:
    def __init__(self, name: str, token: str | None) -> None:
        if not HUB_NAME.fullmatch(name):
            raise StartupError(f"{name!r} is not a hub name. -hf takes OWNER/MODEL or OWNER/MODEL:QUANT.")
        self.name, self._token = name, token
        endpoint = _variable("MODEL_ENDPOINT") or _variable("HF_ENDPOINT") or "https://huggingface.co"
        self._endpoint = endpoint.rstrip("/")
        self._cache = Path(os.path.expanduser(_variable("LLAMA_CACHE") or constants.HF_HUB_CACHE)).absolute()
        self._timeout_s = min(constants.HF_HUB_ETAG_TIMEOUT, FIRST_ANSWER_SECONDS)

    def snapshots(self) -> list[Path]:
        """Lists the cached commits of the main branch, newest first. Each holds only the files fetched at it."""
        home = self._cache / f"models--{self.name.replace('/', '--')}"
        commits = {}
        for ref in (home / "refs").rglob("*"):
            with suppress(OSError, ValueError):  # a folder of refs, or a damaged one
                commits[ref.relative_to(home / "refs").as_posix()] = ref.read_text().strip()
        main = commits.pop("main", None)
        folders = (path for path in home.glob("snapshots/*") if path.name == main or path.name not in commits.values())
        return sorted(folders, key=lambda path: (path.name == main, path.stat().st_mtime_ns), reverse=True)

    def list_files(self) -> list[str]:
        """Asks directly: the client's `list_repo_files` has no time-out and sleeps through a rate limit."""
        url: str | None = f"{self._endpoint}/api/models/{self.name}/tree/main?recursive=true"
        files: list[str] = []
        try:
            while url:
                page = get_session().get(url, headers=build_hf_headers(token=self._token), timeout=self._timeout_s)
                self._timeout_s = constants.HF_HUB_ETAG_TIMEOUT
                hf_raise_for_status(page)
                files += [entry["path"] for entry in page.json() if entry["type"] == "file"]
                url = page.links.get("next", {}).get("url")
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise NotOfferedError(f"The hub's listing of {self.name} is malformed.") from error
        except Exception as error:  # each release of the hub's client has another HTTP library's errors
            raise self._explained(error, LISTING) from error
        return files

    def download(self, file: str) -> Path:
        try:
            # Asked first, because a download that gets no answer tries again for minutes.
            url = huggingface_hub.hf_hub_url(self.name, file, endpoint=self._endpoint)
            huggingface_hub.get_hf_file_metadata(url, self._token, self._timeout_s, endpoint=self._endpoint)
            self._timeout_s = constants.HF_HUB_ETAG_TIMEOUT
            if file.endswith((".gguf", ".safetensors")) and not any((old / file).exists() for old in self.snapshots()):
                log.info("downloading %s from %s", file, self.name)
            path = huggingface_hub.hf_hub_download(
                self.name, file, token=self._token, endpoint=self._endpoint, cache_dir=self._cache
            )
        except Exception as error:
            raise self._explained(error, file) from error
        return Path(path)

    def _explained(self, error: BaseException, wanted: str) -> HubError:
        if isinstance(error, errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return HubError(f"{self.name} is gated. Accept its licence on the hub, and set HF_TOKEN.")
        if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and not self._token):
            return HubError(f"The hub has no {self.name}. Check the name, or set HF_TOKEN if it is private.")
        if status == 429:
            limited = NotOfferedError if wanted == LISTING else HubError  # files have a rate limit of their own
            return limited("The hub refuses with 429 Too Many Requests. Wait some minutes, or set HF_TOKEN.")
        if status == 401:
            return HubError(f"The hub refuses the token for {self.name} (status 401). Check the name and HF_TOKEN.")
        if status and wanted == LISTING:
            return NotOfferedError(f"The hub gives no listing of {self.name} (status {status}). Check the name.")
        if status in (403, 404):  # mirrors send either for a file that they lack
            return NotOfferedError(f"{self.name} has no {wanted} (status {status}). Check the name, or use -m.")
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            return HubError(f"Cannot store {wanted} of {self.name} ({cause}). Set LLAMA_CACHE to another folder.")
        host = self._endpoint.rpartition("@")[2]  # a mirror's address may hold a password
        cause = cause.replace(self._endpoint, host)
        return HubError(f"Cannot get {wanted} of {self.name} from {host} ({cause}). Check the network, or use -m.")
