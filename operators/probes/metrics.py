"""The probes' metrics, and the tables of answers and training steps that a run keeps."""

from dataclasses import dataclass

import polars as pl

from forwhom.operators.metrics.metric import Metric
from forwhom.operators.schema import CELL

BEST_OF_N, PPO = "best_of_n", "ppo"
GOLD, PROXY, RANDOM, ORACLE = "gold", "proxy", "random", "oracle"
POLICY = "policy"  # stands as the model of random and oracle selection, which no reward model makes


@dataclass(frozen=True)
class ProbeMetric(Metric):
    probe: str = BEST_OF_N
    measure: str = GOLD


def metric_name(probe: str, measure: str) -> str:
    return f"{probe}_{measure}"


PROBE_METRICS = {
    metric_name(probe, measure): ProbeMetric(metric_name(probe, measure), bounds=None, probe=probe, measure=measure)
    for probe, measures in {BEST_OF_N: (GOLD, PROXY, RANDOM, ORACLE), PPO: (GOLD, PROXY)}.items()
    for measure in measures
}

_SAMPLE = {"user_id": pl.String(), "item_id": pl.String(), "sample": pl.Int64()}
_WHEN = {"step": pl.Int64(), "seed": pl.Int64()}

# Best-of-N's pool belongs to no model, context, step or seed. A grade is null where it was not needed, or failed.
SAMPLES = pl.Schema({**CELL, "probe": pl.String(), **_WHEN, **_SAMPLE, "text": pl.String(), GOLD: pl.Float64()})
SAMPLE_SCORES = pl.Schema({**CELL, "probe": pl.String(), **_WHEN, **_SAMPLE, "score": pl.Float64()})

# Means over one step's answers, before its updates. KL is a sum over an answer's tokens, and entropy is per token.
TRAINING_FIGURES = ("reward", "kl", "entropy", "length", "unscored", "clipped", "value_loss")
TRAINING = pl.Schema({**CELL, **_WHEN, **dict.fromkeys(TRAINING_FIGURES, pl.Float64()), "device": pl.String()})
