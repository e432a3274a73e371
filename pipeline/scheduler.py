"""Answer operators' rounds: engines run side by side as the cluster allows, and one that breaks fails alone."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import compress

from forwhom.operators.storage import Folder
from forwhom.pipeline.actor import USAGE, EngineFailed
from forwhom.pipeline.cache import Cache
from forwhom.pipeline.cluster import Cluster
from forwhom.pipeline.placement import Placement, admit, place
from forwhom.pipeline.progress import ProgressBar
from forwhom.pipeline.shards import Shard
from forwhom.pipeline.work import Stage, Work, stages

BATCHES_PER_REPLICA = 8  # enough for replicas to end together, and for the progress bar to move
ATTEMPTS_IN_VAIN = 2


@dataclass(frozen=True)
class _Lacking:
    requests: int
    shards: Sequence[Shard]  # those that have them


@dataclass(frozen=True, eq=False)
class _Job:
    stage: Stage
    placement: Placement
    lacking: _Lacking


class Scheduler:
    def __init__(
        self, cluster: Cluster, cache: Cache, feeds: Folder, shards: Sequence[Shard], progress: ProgressBar
    ) -> None:
        self.cluster = cluster
        self.cache = cache
        self.feeds = feeds
        self.shards = shards
        self.progress = progress
        self.stopping = False
        self.usage: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def answer(self, works: Sequence[Work]) -> dict[str, str]:
        """Fill the cache with every reply that the works need. Returns why some could not have theirs, by name."""
        errors: dict[str, str] = {}
        for depth in range(max((len(work.steps.rounds) for work in works), default=0)):
            healthy = [work for work in works if work.name not in errors]
            if jobs := [job for stage in stages(healthy, depth) if (job := self._plan(stage))]:
                self.progress.expect(sum(job.lacking.requests for job in jobs))
                errors |= self._run_side_by_side(jobs)
        return errors

    def _plan(self, stage: Stage) -> _Job | None:
        self.cache.mark_used(stage.engine)
        asked, lacking = self._count(stage)
        self._record(stage, requests=asked, cache_hits=asked - lacking.requests, tokens=0, seconds=0, gpu_seconds=0)
        if not lacking.requests:
            return None
        return _Job(stage, place(stage.works[0].name, stage.engine.resources, self.cluster.nodes), lacking)

    def _count(self, stage: Stage) -> tuple[int, _Lacking]:
        asked, missing = zip(*self.cluster.map(partial(stage.count, self.cache), self.shards), strict=True)
        return sum(asked), _Lacking(sum(missing), list(compress(self.shards, missing)))

    def _run_side_by_side(self, jobs: Sequence[_Job]) -> dict[str, str]:
        from forwhom.pipeline.pool import stop_all

        errors: dict[str, str] = {}
        waiting = sorted(jobs, key=lambda job: -job.placement.gpus)
        running: dict[Future[None], tuple[_Job, range]] = {}
        with ThreadPoolExecutor(len(jobs)) as threads:
            try:
                while waiting or running:
                    for job in list(waiting):
                        held = [(other.placement, replicas[0]) for other, replicas in running.values()]
                        if replicas := admit(job.placement, held, [other.placement for other in waiting]):
                            waiting.remove(job)
                            running[threads.submit(self._run, job, replicas)] = job, replicas
                    # Polars' signal handler makes an endless wait deaf to Ctrl-C.
                    for ended in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                        job, _ = running.pop(ended)
                        try:
                            ended.result()
                        except EngineFailed as error:
                            errors |= {work.name: str(error) for work in job.stage.works}
            finally:
                # After Ctrl-C or a fault of the driver's own, no thread may outlive Ray.
                self.stopping = bool(running)
                while wait(running, timeout=0.1).not_done:
                    stop_all()
        return errors

    def _run(self, job: _Job, replicas: range) -> None:
        """A pool that Ray loses is started again on what is left, for as long as that shrinks."""
        from forwhom.pipeline.pool import PoolLost

        self.progress.say(f"Running {job.stage.works[0].name}")
        lacking, in_vain, shown = job.lacking, 0, 0
        try:
            while lacking.requests and not self.stopping:
                try:
                    for requests in self._stream(job, lacking.shards, replicas):
                        shown += requests
                        self.progress.advance(requests)
                    return
                except PoolLost as lost:
                    before, (_, lacking) = lacking.requests, self._count(job.stage)
                    in_vain = in_vain + 1 if lacking.requests >= before else 0
                    if in_vain == ATTEMPTS_IN_VAIN:
                        raise EngineFailed(
                            f"Its process died again and again, or Ray could not run it: {lost}"
                        ) from lost
        finally:
            self.progress.advance(job.lacking.requests - shown)

    def _stream(self, job: _Job, shards: Sequence[Shard], replicas: range) -> Iterator[int]:
        from forwhom.pipeline.pool import stream

        stage, engine, gpus = job.stage, job.stage.engine, job.placement.gpus
        feed = self.feeds / engine.fingerprint
        at_least = math.ceil(BATCHES_PER_REPLICA * min(replicas[-1], job.placement.slots) / len(shards))
        write = partial(stage.write_batches, self.cache, feed, engine.batch_characters(on_gpu=bool(gpus)), at_least)
        try:
            files = [file for written in self.cluster.map(write, shards) for file in written]
            # A small job must not load its model on every GPU, nor have an autoscaler start nodes for it.
            useful = len(files) if job.placement.replicas else math.ceil(len(files) / BATCHES_PER_REPLICA)
            replicas = range(min(replicas[0], useful), min(replicas[-1], useful) + 1)
            for receipt in stream(feed, files, engine, self.cache, job.placement, replicas):
                used = {name: receipt[name] for name in USAGE if receipt[name]}
                self._record(stage, **used, gpu_seconds=receipt["seconds"] * gpus)
                yield receipt["requests"]
        finally:
            self.feeds.remove(engine.fingerprint)

    def _record(self, stage: Stage, **amounts: float) -> None:
        """Models that share an engine share its usage, so that a sum over models is the run's."""
        for work in stage.works:
            for name, amount in amounts.items():
                self.usage[work.name][name] += amount / len(stage.works)
