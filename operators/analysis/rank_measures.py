"""How alike two rankings of the same models are. Models lie along the last axis, and higher scores are better.

A measure is NaN where either side ranks all models alike.
"""

from collections.abc import Callable

import numpy as np

from forwhom.operators.analysis.grouping import Floats

PERSISTENCE = 0.8  # of rank-biased overlap: the top three places carry about two thirds of the weight


def _signs(scores: Floats) -> Floats:
    return np.sign(scores[..., :, None] - scores[..., None, :])


def mid_ranks(scores: Floats) -> Floats:
    """Centred on 0, with the best highest."""
    return _signs(scores).sum(-1) / 2


def _within_depth(scores: Floats) -> Floats:
    """For each depth and model, its chance to be that near the top if ties were broken at random."""
    signs = _signs(scores)
    above, tied = (signs < 0).sum(-1)[..., None, :], (signs == 0).sum(-1)[..., None, :]
    return np.clip((np.arange(1, scores.shape[-1] + 1)[:, None] - above) / tied, 0, 1)


def _cosine(x: Floats, y: Floats, weights: Floats | float = 1.0, axis: int | tuple[int, int] = -1) -> Floats:
    return (weights * x * y).sum(axis) / np.sqrt((weights * x * x).sum(axis) * (weights * y * y).sum(axis))


def _spearman(benchmark: Floats, probe: Floats) -> Floats:
    return _cosine(mid_ranks(benchmark), mid_ranks(probe))


def _weighted_kendall(benchmark: Floats, probe: Floats) -> Floats:
    """As SciPy's `weightedtau`: a pair weighs 1 / rank of each, by one ranking and then by the other."""
    signs, taus = (_signs(benchmark), _signs(probe)), []
    for keys in ((-probe, -benchmark), (-benchmark, -probe)):
        weights = 1 / (1 + np.lexsort(keys).argsort())
        taus.append(_cosine(*signs, weights[..., :, None] + weights[..., None, :], (-2, -1)))
    return (taus[0] + taus[1]) / 2


def _ndcg(benchmark: Floats, probe: Floats) -> Floats:
    """A model's gain is its grade above the worst model's. With whole grades, any order would score near 1."""
    gains = probe - probe.min(-1, keepdims=True)
    discounts = 1 / np.log2(np.arange(probe.shape[-1]) + 2)
    drops = discounts - np.append(discounts[1:], 0)
    earned, best = ((drops @ _within_depth(scores) * gains).sum(-1) for scores in (benchmark, probe))
    return earned / best


def _overlap(benchmark: Floats, probe: Floats) -> Floats:
    """The last depth takes the weight of all beyond it, so equal rankings get 1."""
    reach = PERSISTENCE ** np.arange(probe.shape[-1])
    return _cosine(_within_depth(benchmark), _within_depth(probe)) @ (reach - np.append(reach[1:], 0))


MEASURES: dict[str, Callable[[Floats, Floats], Floats]] = {
    "spearman": _spearman,
    "weighted_kendall": _weighted_kendall,
    "ndcg": _ndcg,
    "rank_biased_overlap": _overlap,
}


def agreement(measure: str, benchmark: Floats, probe: Floats) -> Floats:
    benchmark, probe = np.broadcast_arrays(benchmark, probe)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = MEASURES[measure](benchmark, probe)
    return np.where((np.ptp(benchmark, axis=-1) > 0) & (np.ptp(probe, axis=-1) > 0), values, np.nan)
