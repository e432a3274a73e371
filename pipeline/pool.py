"""Stream batches through a Ray Data actor pool."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask
from ray.exceptions import RayError

from forwhom.operators.engines.request import EngineSpec
from forwhom.operators.storage import Folder
from forwhom.pipeline.actor import EngineActor, EngineFailed
from forwhom.pipeline.cache import Cache
from forwhom.pipeline.placement import Placement

# Ray's default is no limit, under which a scorer that always dies would never end.
RETRIES = 2
DATASET = "forwhom"


class PoolLost(Exception):
    """Ray gave up on a batch. A dead node can cause that too, by using up the retries before it is known dead."""


class _Batches(Datasource):
    """A block per file, so that Ray neither merges nor splits what was packed to share prefixes."""

    def __init__(self, folder: Folder, files: Sequence[tuple[str, int]]) -> None:
        super().__init__()
        self.folder = folder
        self.files = files

    def estimate_inmemory_data_size(self) -> int:
        return sum(size for _, size in self.files)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        return [
            ReadTask(partial(_read, self.folder, name), BlockMetadata(num_rows=None, size_bytes=size, exec_stats=None))
            for name, size in self.files
        ]


def _read(folder: Folder, name: str) -> list[pa.Table]:
    return [pa.ipc.open_stream(folder.read_bytes(name)).read_all()]


def stream(
    folder: Folder,
    files: Sequence[tuple[str, int]],
    engine: EngineSpec,
    cache: Cache,
    placement: Placement,
    replicas: range,
) -> Iterator[dict[str, Any]]:
    """A receipt per batch. The pool starts with the first of `replicas` and may grow to the last."""
    if not files:  # another run that shares the cache has just answered them all
        return
    # Reading takes no CPU of Ray's, so actors that hold every CPU cannot starve it.
    batches = ray.data.read_datasource(
        _Batches(folder, files),
        override_num_blocks=len(files),
        num_cpus=0,
        concurrency=min(len(files), 2 + min(replicas[-1], placement.slots) // 8),
    )
    context = batches.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None
    context.execution_no_progress_timeout_s = -1  # a large model loads for long, and a pool may wait for its turn
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # the retries have no other setting yet
    receipts = batches.map_batches(
        EngineActor,
        fn_constructor_args=(engine, placement.hardware, cache),
        batch_format="pyarrow",
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=replicas[0],
            max_size=replicas[-1],
            max_tasks_in_flight_per_actor=engine.batches_at_once + 1,
            max_concurrent_calls_per_actor=engine.batches_at_once,
            enable_true_multi_threading=engine.batches_at_once > 1,
        ),
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        max_task_retries=RETRIES,
    )
    receipts.set_name(DATASET)
    try:
        with closing(
            receipts.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0).__iter__()
        ) as blocks:
            for receipt in (receipt for block in blocks for receipt in block.to_pylist()):
                if receipt["error"]:
                    raise EngineFailed(receipt["error"])
                yield receipt
    except RayError as error:
        raise PoolLost(" ".join(str(error).split())[:300]) from error


def stop_all() -> None:
    """End every pool now. Before its first result, a dataset gives no other handle on its executor than the thread."""
    for thread in threading.enumerate():
        if thread.name.startswith(f"StreamingExecutor-{DATASET}"):
            thread.shutdown(force=True)  # type: ignore[attr-defined]
