"""Put scorers on the run's Ray as one Serve application, and take them off again."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

from forwhom.operators.contexts import Context
from forwhom.operators.engines.request import Hardware
from forwhom.operators.errors import InputError
from forwhom.operators.rounds import Steps
from forwhom.operators.scorers import Scorer
from forwhom.pipeline.actor import EngineFailed
from forwhom.pipeline.cluster import Cluster
from forwhom.pipeline.serve.client import RewardClient, operation_name
from forwhom.pipeline.serve.needs import Need, check_fit, need_of
from forwhom.pipeline.serve.operations import Operation, Scoring, Telling

NONE: Mapping[str, Any] = {}
LOGS = {"log_level": "WARNING", "enable_access_log": False}


class NotAReward(InputError):
    """A scorer that works in a run, and cannot be served."""


def reward_steps(scorer: Scorer, is_fitted: bool = False) -> Steps:
    if not scorer.scores_alone:
        raise NotAReward("it gives no score to a response on its own. A judge does with pointwise: true.")
    steps = scorer.steps()
    if any(round_.grades for round_ in steps.rounds):
        raise NotAReward("it needs the answer key.")
    if steps.fit and not is_fitted:
        raise NotAReward("it first has to learn from a whole dataset.")
    return steps


def service_needs(scorers: Mapping[str, Scorer], cluster: Cluster) -> list[Need]:
    """What `reward_service` would hold. Nothing is loaded."""
    operations = _operations(scorers, NONE, dict.fromkeys(scorers))
    return [_need(group, cluster) for group in _groups(operations)]


@contextmanager
def reward_service(
    scorers: Mapping[str, Scorer],
    cluster: Cluster,
    *,
    contexts: Mapping[str, Context] = NONE,
    fitted: Mapping[str, Any] = NONE,
    beside: Sequence[Need] = (),
) -> Iterator[RewardClient]:
    """Gives a client once every model is loaded. It opens no HTTP port, and frees all that it holds on exit.

    `fitted` has what a scorer's `Steps.fit` learnt. `beside` is what else must fit on the cluster at the same time.
    """
    groups = _groups(_operations(scorers, contexts, fitted))
    needs = [_need(group, cluster) for group in groups]
    check_fit([*needs, *beside], cluster.nodes)
    application = f"forwhom-{uuid4().hex[:12]}"
    with _serve_instance() as serve:
        names = [f"{application}-{number}" for number in range(len(groups))]
        try:
            deployed = _deploy(serve, names, groups, needs, cluster)
            handles = {name: handle for group, handle in zip(groups, deployed, strict=True) for name in group}
            yield RewardClient(
                application,
                {name: handles[operation_name("model", name)] for name in scorers},
                {name: handles[operation_name("context", name)] for name in contexts},
            )
        finally:
            serve.context._get_global_client().delete_apps(names)


def _operations(
    scorers: Mapping[str, Scorer], contexts: Mapping[str, Context], fitted: Mapping[str, Any]
) -> dict[str, Operation]:
    operations: dict[str, Operation] = {}
    try:
        for name, scorer in scorers.items():
            where = f"models.{name} cannot be served"
            operations[operation_name("model", name)] = Scoring(reward_steps(scorer, name in fitted), fitted.get(name))
        for name, context in contexts.items():
            where = f"context_options.{name}"
            operations[operation_name("context", name)] = Telling(context.steps(), context)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    return operations


def _groups(operations: Mapping[str, Operation]) -> list[dict[str, Operation]]:
    """Those that ask the same engines share their replicas, as do all that ask none."""
    groups: dict[frozenset[str], dict[str, Operation]] = {}
    for name, operation in operations.items():
        groups.setdefault(frozenset(operation.engines), {})[name] = operation
    return list(groups.values())


def _need(group: Mapping[str, Operation], cluster: Cluster) -> Need:
    engines = [engine for operation in group.values() for engine in operation.engines.values()]
    return need_of(", ".join(group), engines, cluster.nodes)


@contextmanager
def _serve_instance() -> Iterator[Any]:
    """One that is already there is left as it is. One that is started here has no HTTP proxy."""
    from ray import serve

    logger = logging.getLogger("ray.serve")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    is_ours = serve.context._get_global_client(raise_if_no_controller_running=False) is None
    try:
        if is_ours:
            serve.start(proxy_location="Disabled")
        yield serve
    finally:
        if is_ours and not serve.status().applications:
            serve.shutdown()
        logger.setLevel(level)


def _deploy(
    serve: Any, names: Sequence[str], groups: Sequence[Mapping[str, Operation]], needs: Sequence[Need], cluster: Cluster
) -> list[Any]:
    from forwhom.pipeline.serve.replica import CALLS_IN_A_BATCH, Replica

    # A head that was given no CPUs is not meant to run models.
    spared = ",".join(node["NodeID"] for node in cluster.ray.nodes() if not node["Resources"].get("CPU"))
    where = {"label_selector": {"ray.io/node-id": f"!in({spared})"}} if spared else {}
    targets = []
    for name, group, need in zip(names, groups, needs, strict=True):
        deployment = serve.deployment(
            Replica,
            num_replicas=need.replicas,
            ray_actor_options={"num_cpus": need.cpus, "num_gpus": need.gpus, **where},
            max_ongoing_requests=4 * CALLS_IN_A_BATCH,
            max_constructor_retry_count=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,
            logging_config=LOGS,
        )
        replicas = deployment.bind(group, Hardware(need.gpus, need.threads))
        targets.append(serve.RunTarget(replicas, name, route_prefix=None))
    try:
        return serve.run_many(targets)
    except RuntimeError as error:
        failed = [need.name for name, need in zip(names, needs, strict=True) if f"{name} failed" in str(error)]
        cause = re.findall(r"EngineFailed: (.*)", str(error)) or [" ".join(str(error).split())[:500]]
        raise EngineFailed(f"{', '.join(failed) or 'The service'} did not start: {cause[-1]}") from error
