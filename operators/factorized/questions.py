"""Which of their past choices each user is asked about next, and their taste after each number of answers."""

from collections.abc import Sequence

import numpy as np

from forwhom.operators.factorized.posterior import Answers, Floats, dot, likeliest_tastes, times

_ENTROPY_WIDTH = 4 * np.log(2)  # a logit t has an entropy of about exp(-t^2 / (2 * this)) bits


def information(logits: Floats, variances: Floats) -> Floats:
    """About how many bits an answer tells of a taste: its entropy, less that which is left once the taste is known.

    It is even in the logit, so it does not depend on which response the user will choose.
    """
    spread = _ENTROPY_WIDTH + variances
    return np.exp(-(logits**2) / (2 * spread)) * (1 - np.sqrt(_ENTROPY_WIDTH / spread))


def tastes_when_chosen(pool: Answers, steps: Sequence[int]) -> list[Floats]:
    """Each question is the unasked one that tells most. Among equals it is the first, so shuffle the pool."""
    users, rank = len(pool.starts), pool.loadings.shape[1]
    tastes: list[Floats] = [np.zeros((users, rank))]
    covariance: Floats = np.tile(np.eye(rank), (users, 1, 1))
    asked = np.zeros(len(pool.user), dtype=bool)
    while len(tastes) <= max(steps) and not asked.all():
        variances = dot(pool.loadings, times(covariance[pool.user], pool.loadings))
        worth = np.where(asked, -1, information(pool.logits(tastes[-1]), variances))
        best = np.flatnonzero(worth == np.maximum.reduceat(worth, pool.starts)[pool.user])
        asked[best[np.diff(pool.user[best], prepend=-1) > 0]] = True
        answers = pool[asked]
        tastes.append(likeliest_tastes(answers, tastes[-1]))
        covariance = np.linalg.inv(answers.precision(tastes[-1]))
    return [tastes[min(step, len(tastes) - 1)] for step in steps]


def tastes_in_order(pool: Answers, turns: Floats, steps: Sequence[int]) -> list[Floats]:
    """Each user's questions come in the order of their `turns`. The steps rise."""
    ordered = pool[np.lexsort((turns, pool.user))]
    tastes: list[Floats] = [np.zeros((len(pool.starts), pool.loadings.shape[1]))]
    for step in steps:
        tastes.append(likeliest_tastes(ordered[ordered.places < step], tastes[-1]) if step else tastes[0])
    return tastes[1:]
