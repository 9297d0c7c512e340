"""On a resume, returns a step's finished children in the order in which they first ended."""

import asyncio
import heapq

# Turns of the event loop between two children, so that the first one's caller can continue.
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
