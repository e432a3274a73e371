"""Ask a running service for scores, from any process on its Ray."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

from forwhom.operators import status
from forwhom.operators.errors import InputError, suggest
from forwhom.pipeline.serve.items import Item, Scored

ITEMS_IN_A_CALL = 16  # a long list is cut up, so that replicas share it
CALLS_AT_ONCE = 128
TIMEOUT_SECONDS = 3600

_ONE_SUSPECT_AT_A_TIME = Lock()


@dataclass(frozen=True)
class RewardClient:
    """It can be pickled, and shared among threads."""

    application: str  # its name in Ray Serve
    models: Mapping[str, Any]  # Serve's handles
    contexts: Mapping[str, Any]

    def score(self, model: str, items: Sequence[Item]) -> list[list[float] | None]:
        """Each item's score per response, or None where it has none. `results` says why."""
        return [result.scores for result in self.results(model, items)]

    def results(self, model: str, items: Sequence[Item], context: str | None = None) -> list[Scored]:
        """With a `context`, each profile is all that is known of the user, and the context picks what is shown."""
        told = _ask(self.contexts, "context", context, items) if context else items
        scored = iter(_ask(self.models, "model", model, [item for item in told if isinstance(item, Item)]))
        return [next(scored) if isinstance(item, Item) else item for item in told]


def operation_name(kind: str, name: str) -> str:
    return f"{kind} {name}"


def _ask(handles: Mapping[str, Any], kind: str, name: str, items: Sequence[Item]) -> list[Any]:
    if name not in handles:
        raise InputError(f"The {kind} '{name}' is not served. {suggest(name, handles)}")
    parts = [items[start : start + ITEMS_IN_A_CALL] for start in range(0, len(items), ITEMS_IN_A_CALL)]
    threads = ThreadPoolExecutor(CALLS_AT_ONCE)
    try:
        replies = threads.map(partial(_call, handles[name], operation_name(kind, name)), parts)
        return [result for reply in replies for result in reply]
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _call(handle: Any, operation: str, items: Sequence[Item]) -> list[Any]:
    """A replica that dies takes a whole batch with it. Each call then goes again alone, so only the cause fails."""
    from ray.exceptions import RayActorError

    try:
        return handle.together.remote((operation, items)).result(timeout_s=TIMEOUT_SECONDS)
    except RayActorError:
        pass
    with _ONE_SUSPECT_AT_A_TIME:
        try:
            return handle.alone.remote((operation, items)).result(timeout_s=TIMEOUT_SECONDS)
        except RayActorError:
            return [Scored(status.FAILED, error="The model's process died twice on this request.")] * len(items)
