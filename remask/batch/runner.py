"""Answers a batch's items, several at once."""

import asyncio
from collections.abc import Callable, Iterable

from remask.batch.items import Item
from remask.gateway.bodies import Object
from remask.gateway.catalogue import Catalogue
from remask.gateway.errors import ApiError
from remask.gateway.exchange import ROUTES, Exchange
from remask_client import Overloaded, Unavailable

_PAUSE_SECONDS = 1
_PATIENCE = 45  # pauses for a server that is away: time enough for a restart


async def answer_all(
    items: Iterable[Item],
    catalogue: Catalogue,
    at_once: int,
    on_answer: Callable[[Item, int, Object], None],
) -> None:
    """A row's own fault is its answer. A server that stays away ends the run."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            on_answer(item, *await _answer(item, catalogue))

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await catalogue.close()


async def _answer(item: Item, catalogue: Catalogue) -> tuple[int, Object]:
    if item.fault:
        return 400, ApiError(400, item.fault).body()
    absences = 0
    while True:
        try:
            return 200, await Exchange(ROUTES[item.url], item.body, catalogue, item.id).reply()
        except Overloaded:
            pass
        except Unavailable:
            if (absences := absences + 1) > _PATIENCE:
                raise
        except Exception as error:
            refusal = ApiError.of(error)
            return refusal.status, refusal.body()
        await asyncio.sleep(_PAUSE_SECONDS)
