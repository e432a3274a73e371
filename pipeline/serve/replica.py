"""One Serve replica. It holds some engines, and runs the calls that are waiting for them as one batch."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray.serve._private import replica as serve_replica

from forwhom.operators.engines.request import Hardware
from forwhom.pipeline.actor import EngineFailed, describe
from forwhom.pipeline.serve.items import Item
from forwhom.pipeline.serve.operations import Operation

Call = tuple[str, Sequence[Item]]  # an operation's name, and its items

CALLS_IN_A_BATCH = 64
WAIT_SECONDS = 0.01  # for company, when the engine is idle


class Replica:
    def __init__(self, operations: Mapping[str, Operation], hardware: Hardware) -> None:
        _listen_on_the_node_address()
        self.operations = operations
        specs = {key: spec for operation in operations.values() for key, spec in operation.engines.items()}
        try:
            self.engines = {key: spec.build(hardware) for key, spec in specs.items()}
        except Exception as error:
            raise EngineFailed(describe(error)) from None
        self.turns = asyncio.Semaphore(min((spec.batches_at_once for spec in specs.values()), default=1))

    @serve.batch(max_batch_size=CALLS_IN_A_BATCH, batch_wait_timeout_s=WAIT_SECONDS)
    async def together(self, calls: list[Call]) -> list[list[Any]]:
        async with self.turns:
            return await asyncio.to_thread(self._answer, calls)

    async def alone(self, call: Call) -> list[Any]:
        async with self.turns:
            return (await asyncio.to_thread(self._answer, [call]))[0]

    def _answer(self, calls: Sequence[Call]) -> list[list[Any]]:
        merged: dict[str, list[Item]] = {}
        for name, items in calls:
            merged.setdefault(name, []).extend(items)
        results = {name: iter(self.operations[name](self.engines, items)) for name, items in merged.items()}
        return [list(islice(results[name], len(items))) for name, items in calls]


def _listen_on_the_node_address() -> None:
    """Once a replica is built, Serve opens a gRPC port for it on every interface, and has no setting for that."""
    bind, address = serve_replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    serve_replica.add_port_to_grpc_server = lambda server, _: bind(server, address)
