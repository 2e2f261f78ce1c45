import asyncio
import threading

import pytest

from manyslot.server.errors import ApiError
from manyslot.server.threads import WorkQueue


def test_a_full_line_refuses_until_it_has_room_again():
    async def scenario():
        line, release = WorkQueue("texts", threads=1, most_tasks=2), threading.Event()
        waiting = [asyncio.create_task(line.run(lambda: release.wait(30))) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(ApiError, match="2 texts") as refusal:
            await line.run(int)
        release.set()
        return refusal.value.status, await asyncio.gather(*waiting), await line.run(int)

    assert asyncio.run(scenario()) == (503, [True, True], 0)
