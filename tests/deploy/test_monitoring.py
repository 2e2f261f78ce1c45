"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes a loaded server."""

import json
import math
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.server.talk import ROOT, parrot_server, speaking_to, streaming
from tests.support.ports import free_port
from tests.support.server import Server

pytestmark = pytest.mark.slow

RULES, SETTINGS = ((ROOT / "deploy" / name).read_text() for name in ("alerts.yml", "prometheus.yml"))
DASHBOARD = json.loads((ROOT / "deploy" / "dashboard.json").read_text())
WINDOW = "[8s]"


@contextmanager
def scraping(server, folder):
    """With the shipped files, in which only the address and the durations change."""
    (folder / "manyslot.key").write_text("for-scrapes\n")
    (folder / "alerts.yml").write_text(re.sub(r"for: \d+m", "for: 2s", RULES.replace("[5m]", WINDOW)))
    address = server.url.removeprefix("http://")
    (folder / "prometheus.yml").write_text(SETTINGS.replace("15s", "1s").replace("127.0.0.1:8080", address))
    listen = f"127.0.0.1:{free_port()}"
    with open(folder / "log", "w") as log:
        command = [
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={listen}",
        ]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)
    prometheus = Server(process, folder / "log", f"http://{listen}")
    try:
        prometheus.wait_for(lambda: "ready to receive web requests" in prometheus.log(), "Prometheus")
        with speaking_to(prometheus):
            yield prometheus
    finally:
        prometheus.stop()


@contextmanager
def load(server, *requests):
    """Each request, a key and a body, has a client that repeats it."""
    is_over = threading.Event()

    def repeat(key, body):
        while not is_over.wait(0.1):
            server.http.post("/completion", json=body, headers={"x-api-key": key})

    with ThreadPoolExecutor(len(requests)) as threads:
        clients = [threads.submit(repeat, *request) for request in requests]
        try:
            yield
        finally:
            is_over.set()
    for client in clients:
        client.result()


def query(prometheus, expression):
    expression = expression.replace("[$__rate_interval]", WINDOW).replace("$instance", ".+")
    reply = prometheus.http.get("/api/v1/query", params={"query": expression}).json()
    assert reply["status"] == "success", reply
    return [(series["metric"], float(series["value"][1])) for series in reply["data"]["result"]]


def wait_for_alert(prometheus, name):
    def summaries():
        alerts = prometheus.http.get("/api/v1/alerts").json()["data"]["alerts"]
        return [
            each["annotations"]["summary"]
            for each in alerts
            if (each["labels"]["alertname"], each["state"]) == (name, "firing")
        ]

    summary = prometheus.wait_for(summaries, name)[0]
    print(f"{name}: {summary}")
    assert "127.0.0.1:" in summary and "error" not in summary


def test_promtool_accepts_the_rules():
    subprocess.run(["promtool", "check", "rules", ROOT / "deploy" / "alerts.yml"], check=True)


def test_every_panel_shows_the_load_and_every_alert_fires_only_for_its_cause(tiny_model, tmp_path):
    (keys := tmp_path / "keys").write_text("for-chats name=alice\nfor-jobs name=batch\nfor-scrapes name=prometheus\n")
    chat = ("for-chats", {"prompt": list(range(70)), "n_predict": 20})
    job = ("for-jobs", {"prompt": list(range(100, 140)), "n_predict": 20, "cache_prompt": False})
    long_one = ("for-jobs", {"prompt": [300], "n_predict": 900, "ignore_eos": True})
    with (
        parrot_server(tiny_model, "--metrics", "--api-key-file", keys, "-c", 1024, "-np", 4) as server,
        scraping(server, tmp_path) as prometheus,
    ):
        server.http.headers["x-api-key"] = "for-chats"
        with load(server, chat, job, ("for-chats", {"prompt": 1})):
            prometheus.wait_for(lambda: query(prometheus, "count_over_time(up[1m]) > 10"), "ten scrapes")
            for panel in DASHBOARD["panels"]:
                for target in panel["targets"]:
                    series = query(prometheus, target["expr"])
                    assert series and all(math.isfinite(value) for _, value in series), target
                    assert set(re.findall(r"\{\{(\w+)", target["legendFormat"])) <= series[0][0].keys(), target
                    if "by (key)" in target["expr"]:
                        assert {labels["key"] for labels, value in series if value > 0} == {"alice", "batch"}
        assert not query(prometheus, "count_over_time(ALERTS[5m])")

        with load(server, chat, ("for-jobs", {"prompt": "a b", "cache_salt": "fail", "stream": True})):
            wait_for_alert(prometheus, "ManyslotFailsRequests")
        with load(server, *[long_one] * 4):
            wait_for_alert(prometheus, "ManyslotPoolTooSmall")
        with streaming(server, "a b", id_slot=0, cache_salt=f"hold:{tmp_path}/go"), ThreadPoolExecutor(1) as thread:
            thread.submit(server.http.post, "/completion", json={"prompt": "a", "id_slot": 0})
            time.sleep(11)  # longer than the rule allows
            (tmp_path / "go").touch()
        wait_for_alert(prometheus, "ManyslotKeyWaits")
        keys.write_text("")
        server.process.send_signal(signal.SIGHUP)
        wait_for_alert(prometheus, "ManyslotReloadFailed")
        server.stop()
        wait_for_alert(prometheus, "ManyslotDown")
        fired = {labels["alertname"] for labels, _ in query(prometheus, "count_over_time(ALERTS[30m])")}
        assert fired == set(re.findall(r"alert: (\w+)", RULES))
