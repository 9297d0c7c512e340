"""Lets the finished children of one step return in a given order."""

import asyncio
import heapq

# Between two of them, so that whoever awaited the first can act on it, or ask for its next step.
LOOP_TURNS = 8


class ReplayOrder:
    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    async def turn(self, place: int) -> None:
        loop = asyncio.get_running_loop()
        mine = loop.create_future()
        if not self._waiting:
            loop.call_soon(self._release, LOOP_TURNS)
        heapq.heappush(self._waiting, (place, id(mine), mine))
        await mine

    def _release(self, turns_left: int) -> None:
        if not turns_left:
            *_, first = heapq.heappop(self._waiting)
            if not first.done():
                first.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._release, (turns_left - 1) % (LOOP_TURNS + 1))
