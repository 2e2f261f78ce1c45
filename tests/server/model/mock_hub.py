"""A small Hugging Face hub on loopback, with the statuses and headers that huggingface_hub's source expects."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event

PAGE_FILES = 3
# The client reads its endpoint and its cache folder when it is imported.
CHILD = """
import json, sys
from manyslot.server.model.resolve import StartupError, resolve_model
for arguments in json.loads(sys.argv[1]):
    try:
        print(resolve_model(None, *arguments))
    except StartupError as error:
        print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if hub.is_silent:
            return hub.closing.wait()
        if hub.status:
            return self.reply(hub.status)
        listing = path.startswith("/api/models/")
        name, _, file = path.removeprefix("/api/models").partition("/tree/main" if listing else "/resolve/main/")
        folder = hub.root / name.strip("/")
        if not folder.is_dir():
            return self.reply(401)  # without a token, the hub does not tell a private repository from none
        if listing:
            return self.list_page(folder) if hub.lists else self.reply(403)
        if "gated" in name and self.headers["Authorization"] != "Bearer letmein":
            return self.reply(401, error="GatedRepo")
        if not (folder / file).is_file():
            return self.reply(404, error="EntryNotFound")
        if self.command == "GET" and file in hub.broken_files:
            return self.reply(403)  # as from the store that holds large files
        return self.reply(200, (folder / file).read_bytes())

    def list_page(self, folder):
        start, names = int(self.path.partition("cursor=")[2] or 0), sorted(os.listdir(folder))
        files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names[start : start + PAGE_FILES]]
        following = f"{self.server.url}{self.path.partition('?')[0]}?cursor={start + PAGE_FILES}"
        link = f'<{following}>; rel="next"' if start + PAGE_FILES < len(names) else ""
        self.reply(200, json.dumps(files).encode(), link=link)

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", link=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("Link", link)
        self.send_header("X-Repo-Commit", self.server.commit * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.home, self.root, self.requests, self.lists = home, home / "hub", [], True
        self.url, self.commit = f"http://127.0.0.1:{self.server_port}", "c"
        self.status, self.broken_files, self.is_silent, self.closing = None, (), False, Event()

    def publish(self, name, *files):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        for file in files:
            (self.root / name / file).write_text(file)

    def resolve(self, *repos, file=None, token=None, offline=False, **variables):
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING", "LLAMA_", "MODEL_ENDPOINT"))
        } | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home / "downloads"),
            "MANYSLOT_CACHE": str(self.home / "cache"),
            "no_proxy": "127.0.0.1",
            **variables,
        }
        calls = json.dumps([[repo, file, token, offline] for repo in repos])
        lines = subprocess.check_output(
            [sys.executable, "-c", CHILD, calls], env=env, text=True, timeout=120
        ).splitlines()
        assert len(lines) == len(repos)
        return lines

    def downloads(self):
        return [path.rpartition("/")[2] for method, path in self.requests if method == "GET" and "/resolve/" in path]
