"""Learn the bases, and how users' weights on them are spread, by the marginal likelihood of many users' choices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forwhom.operators.factorized.posterior import (
    Answers,
    Floats,
    Ints,
    dot,
    likeliest_tastes,
    log_loss,
    sigmoid,
    times,
)

SCORE_PRIOR = 2.5  # the prior SD of a weight on a scorer, in log-odds for a typical difference of its scores
EMBEDDING_PRIORS = (0.1, 0.3, 1.0, 3.0, 10.0)  # the same for an embedding, of which validation picks one
PROMPT_FOLDS = 3
MAX_ITERATIONS = 200


@dataclass(frozen=True)
class Choices:
    """Past choices in numbers alone, in runs of one user."""

    user: NDArray[np.uint64]
    prompt: NDArray[np.uint64]
    differences: Floats  # the features of the chosen response minus those of the rejected one

    def __getitem__(self, rows: NDArray) -> "Choices":
        return Choices(self.user[rows], self.prompt[rows], self.differences[rows])

    @property
    def user_numbers(self) -> Ints:
        return np.unique(self.user, return_inverse=True)[1]


@dataclass(frozen=True)
class Population:
    """A user with the standard normal taste z has the reward features . (weights[:, 0] + weights[:, 1:] z)."""

    weights: Floats
    embedding_prior: float | None = None

    def answers(self, user: Ints, differences: Floats) -> Answers:
        rewards = differences @ self.weights
        return Answers(user, rewards[:, 0], rewards[:, 1:])


def learn(choices: Choices, scorers: int, rank: int, components: int) -> Population:
    """The first `scorers` features are scores, and any others an embedding. `choices` are sorted by user."""
    import scipy.optimize  # noqa: F401  (it brings a BLAS of its own, which the limit must find)
    from threadpoolctl import threadpool_limits

    # These products are small: with threads that wait on each other, a busy machine takes ten times as long.
    with threadpool_limits(1, "blas"):
        projection = _projection(choices.differences, scorers, components)
        reduced = Choices(choices.user, choices.prompt, choices.differences @ projection)
        rank = min(rank, projection.shape[1])
        prior = _validated_prior(reduced, scorers, rank) if projection.shape[1] > scorers else None
        return Population(projection @ _fit(reduced, scorers, rank, prior or SCORE_PRIOR).weights, prior)


def _projection(differences: Floats, scorers: int, components: int) -> Floats:
    """Scales each score, and the embedding's principal components together, to a root mean square of 1."""
    from scipy.linalg import block_diag

    scores, embedded = np.hsplit(differences, [scorers])
    sizes = np.sqrt((scores**2).mean(0))
    variances, directions = np.linalg.eigh(embedded.T @ embedded / len(embedded))
    kept = np.flatnonzero(variances >= 1e-10 * variances.sum())[-components:]
    scaled = directions[:, kept] / np.sqrt(variances[kept].sum() or 1)
    return block_diag(np.diag(1 / np.where(sizes > 0, sizes, np.inf)), scaled)


def _validated_prior(choices: Choices, scorers: int, rank: int) -> float:
    """Widened for as long as it predicts these users' choices on held-out prompts better."""
    fold = np.unique(choices.prompt, return_inverse=True)[1] % PROMPT_FOLDS
    splits = [(choices[fold != held], choices[fold == held]) for held in np.unique(fold) if fold.any()]
    best = (np.inf, EMBEDDING_PRIORS[0])
    for prior in EMBEDDING_PRIORS:
        loss = sum(_held_out_loss(_fit(known, scorers, rank, prior), known, held) for known, held in splits)
        if loss >= best[0]:
            break
        best = (loss, prior)
    return best[1]


def _held_out_loss(population: Population, known: Choices, held: Choices) -> float:
    """Of predictions that allow for what is still unknown of each user."""
    users, numbers = np.unique(np.concatenate([known.user, held.user]), return_inverse=True)
    rank = population.weights.shape[1] - 1
    tastes, covariance = np.zeros((len(users), rank)), np.tile(np.eye(rank), (len(users), 1, 1))
    answers, seen = population.answers(known.user_numbers, known.differences), np.unique(numbers[: len(known.user)])
    tastes[seen] = likeliest_tastes(answers)
    covariance[seen] = np.linalg.inv(answers.precision(tastes[seen]))
    new = population.answers(numbers[len(known.user) :], held.differences)
    variances = dot(new.loadings, times(covariance[new.user], new.loadings))
    return float(log_loss(new.logits(tastes) / np.sqrt(1 + np.pi * variances / 8)).sum())


def _fit(choices: Choices, scorers: int, rank: int, embedding_prior: float) -> Population:
    from scipy.optimize import minimize

    user, features = choices.user_numbers, choices.differences
    priors = np.where(np.arange(features.shape[1]) < scorers, SCORE_PRIOR, embedding_prior)[:, None]
    # The search runs in units of about one standard error, in which it needs far fewer steps.
    units = 1 / np.sqrt((features**2).sum(0)[:, None] / 10 + priors**-2)
    tastes = None

    def objective(flat: Floats) -> tuple[float, Floats]:
        nonlocal tastes
        weights = flat.reshape(-1, rank + 1) * units
        answers = Population(weights).answers(user, features)
        tastes = likeliest_tastes(answers, tastes)
        loss, slopes = marginal_loss(answers, tastes)
        gradient = features.T @ slopes + weights / priors**2
        return loss + float(((weights / priors) ** 2).sum()) / 2, (gradient * units).ravel()

    start = np.hstack([np.zeros_like(units), _disputed_directions(user, features * units.T, rank)])
    options = {"maxiter": MAX_ITERATIONS, "ftol": 1e-7}
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return Population(found.x.reshape(-1, rank + 1) * units)


def _disputed_directions(user: Ints, features: Floats, rank: int) -> Floats:
    """A start that needs no seed: where a user's choices agree with each other, and not with everyone's."""
    centred = features - features.mean(0)
    sums = np.add.reduceat(centred, np.flatnonzero(np.diff(user, prepend=-1)))
    return np.linalg.eigh(sums.T @ sums - centred.T @ centred)[1][:, -rank:] * 3


def marginal_loss(answers: Answers, tastes: Floats) -> tuple[float, Floats]:
    """Laplace's approximation to the negative log-likelihood, given the likeliest tastes.

    With it comes its exact gradient in each answer's offset and loadings, which allows for how those tastes move.
    """
    user, loadings = answers.user, answers.loadings
    precision = answers.precision(tastes)
    covariance = np.linalg.inv(precision)
    surprise = sigmoid(-answers.logits(tastes))
    curvature = surprise * (1 - surprise)
    spread = times(covariance[user], loadings)
    flattening = dot(loadings, spread) * curvature * (surprise - 0.5)
    shift = times(covariance, answers.total(loadings * flattening[:, None]))[user]
    by_offset = flattening - surprise - curvature * dot(loadings, shift)
    by_loadings = by_offset[:, None] * tastes[user] + curvature[:, None] * spread + surprise[:, None] * shift
    loss = answers.loss(tastes).sum() + np.linalg.slogdet(precision)[1].sum() / 2
    return float(loss), np.column_stack([by_offset, by_loadings])
