"""Runs `manyslot bench` as a user would, and hands back what it printed and saved."""

import itertools
import shlex
import sys
from types import SimpleNamespace

import pytest

from manyslot.bench.main import main
from manyslot.bench.reports.results import load
from tests.bench import mock_server


@pytest.fixture
def bench(tmp_path, capsys):
    paths = (tmp_path / f"results-{number}.json" for number in itertools.count())

    def run(*arguments):
        path = next(paths)
        try:
            status = main([*map(str, arguments), "--json", str(path)])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, path=path, results=path.exists() and load(path))

    return run


@pytest.fixture
def mock():
    with mock_server.serving() as server:
        yield server


@pytest.fixture
def mock_command():
    return shlex.join([sys.executable, "-S", mock_server.__file__])
