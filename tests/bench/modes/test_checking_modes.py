"""`soak`, `probes` and `speculation`, in small. What they say of speed and memory is left to the benchmark."""

import re

from manyslot.bench.modes import probes, soak, speculation


def test_a_short_soak_finds_the_server_as_it_was(bench, tiny_model, monkeypatch):
    strains, quick = soak.strains, ("too large a header", "a saved slot", "a large body, then a hang-up")
    monkeypatch.setattr(soak, "strains", lambda random: {name: strains(random)[name] for name in quick})
    for name, value in {"BURST_CONNECTIONS": 12, "STRAIN_PAUSE_SECONDS": 0.5, "SPEED_SECONDS": 0.01}.items():
        monkeypatch.setattr(soak, name, value)
    soaked = bench("soak", "-m", tiny_model, "-t", 1, "--clients", 3, "--minutes", 0.01)
    found = {finding.name.removeprefix("soak-"): finding for finding in soaked.results.findings}
    assert list(found) == ["replies", "pages", "files", "memory", "speed", "answers"], soaked.err
    assert all(found[name].holds for name in ("replies", "pages", "answers")), soaked.out
    assert int(re.search(r"(\d+) answered", found["replies"].summary)[1]) >= 2 * 12
    assert soaked.status == (not all(finding.holds for finding in found.values()))


def test_the_server_takes_every_load_of_the_probes(bench, tiny_model, monkeypatch):
    tenths = {name: (route, lambda _, body=body: body(1)) for name, (route, body) in probes.LOADS.items()}
    monkeypatch.setattr(probes, "LOADS", tenths)
    probed = bench("probes", "-m", tiny_model, "-t", 1)
    assert [finding.name for finding in probed.results.findings] == list(tenths), probed.err
    for finding in probed.results.findings:
        assert min(finding.values.values()) > 0
        assert finding.holds == (finding.values["wait_seconds"] < probes.MOST_WAIT_SECONDS)


def test_speculation_finds_the_same_answers_with_drafts(bench, tiny_model, monkeypatch):
    monkeypatch.setattr(speculation, "ROUNDS", 1)
    monkeypatch.setattr(speculation, "NEW_TOKENS", 24)
    compared = bench("speculation", "-m", tiny_model, "-t", 1, "--flags=--ignore-eos")
    assert compared.status == 0, compared.err + compared.out
    assert [finding.name for finding in compared.results.findings] == [
        f"speculation-{task}" for task in ("repeat", "edit", "invent")
    ]
    for finding in compared.results.findings:
        assert finding.holds and finding.values["predicted_n"] == 24
        assert finding.values["draft_n_accepted"] <= finding.values["draft_n"]
