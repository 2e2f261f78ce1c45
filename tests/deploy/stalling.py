"""The real back end, whose step goes on while a file in $STALL_FOLDER says so: `slow` computes, `stuck` only spins."""

import os
from pathlib import Path

from manyslot.server.model import selection


def load(path, config):
    backend, folder = selection.load(path, config), Path(os.environ["STALL_FOLDER"])
    run = backend.runner.run

    def stall(plan):
        (folder / "in-step").touch()
        while (folder / "slow").exists():
            run(plan)
            for span in plan:
                backend.runner.truncate(span.sequence, span.first_position)
        while (folder / "stuck").exists():
            pass
        return run(plan)

    backend.runner.run = stall
    return backend
