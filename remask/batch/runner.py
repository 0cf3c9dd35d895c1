"""Answers a batch's items, several at once."""

import asyncio
from collections.abc import Callable, Iterable

from remask.batch.items import Item
from remask.gateway.apis.fields import Object
from remask.gateway.callers import Caller, message_of
from remask.gateway.errors import ApiError
from remask_client import Unavailable

_PAUSE_SECONDS = 1
_PATIENCE = 45  # retries while the server is unreachable, which is long enough for a restart


async def answer_all(
    items: Iterable[Item],
    caller: Caller,
    at_once: int,
    on_answer: Callable[[Item, int, Object], None],
) -> None:
    """A bad row gets an error as its result. A server that stays unreachable ends the run."""
    waiting = iter(items)

    async def work() -> None:
        for item in waiting:
            on_answer(item, *await _answer(item, caller))

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await caller.close()


async def _answer(item: Item, caller: Caller) -> tuple[int, Object]:
    if item.body is None:
        return 400, ApiError(400, str(item.fault)).body()
    absences = 0
    while True:
        try:
            status, reply = await caller.post(item.url, item.body, item.id)
        except Unavailable as error:
            status, reply = 503, str(error)
        absences += status in (502, 503)
        if absences > _PATIENCE or status == 401:
            raise Unavailable(message_of(reply))
        if status not in (429, 502, 503):
            break
        await asyncio.sleep(_PAUSE_SECONDS)
    fields = reply if isinstance(reply, dict) else {}
    is_error = isinstance(error_field := fields.get("error"), dict) and "message" in error_field
    if is_error or "choices" in fields or "output" in fields:
        return status, fields
    return status, ApiError(status, f"status {status}: {message_of(reply)}").body()  # a proxy's
