"""What users' answers say of their tastes, for many users at once.

A user's taste z is standard normal, and an answer has the probability sigmoid(offset + loadings . z).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.intp]

TOLERANCE = 1e-7
MAX_NEWTON_STEPS = 100


def sigmoid(logits: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def log_loss(logits: Floats) -> Floats:
    return np.maximum(-logits, 0) + np.log1p(np.exp(-np.abs(logits)))


def dot(left: Floats, right: Floats) -> Floats:
    """Row by row."""
    return np.einsum("ij,ij->i", left, right)


def times(matrices: Floats, vectors: Floats) -> Floats:
    """Row by row."""
    return np.einsum("ijk,ik->ij", matrices, vectors)


@dataclass(frozen=True)
class Answers:
    """Each is the chosen response minus the rejected one. They stand in runs, one for each of users 0, 1, ..."""

    user: Ints
    offsets: Floats  # the population's log-odds
    loadings: Floats  # what each dimension of taste adds to them

    def __getitem__(self, rows: NDArray) -> "Answers":
        """The rows must leave every user at least one."""
        return Answers(self.user[rows], self.offsets[rows], self.loadings[rows])

    @cached_property
    def starts(self) -> Ints:
        return np.flatnonzero(np.diff(self.user, prepend=-1))

    @cached_property
    def places(self) -> Ints:
        """Each answer's place among its user's."""
        return np.arange(len(self.user)) - self.starts[self.user]

    def total(self, values: Floats) -> Floats:
        """For each user."""
        return np.add.reduceat(values, self.starts)

    def logits(self, tastes: Floats) -> Floats:
        return self.offsets + dot(self.loadings, tastes[self.user])

    def loss(self, tastes: Floats) -> Floats:
        """Each user's negative log posterior, up to a constant."""
        return self.total(log_loss(self.logits(tastes))) + dot(tastes, tastes) / 2

    def precision(self, tastes: Floats) -> Floats:
        """The Hessian of `loss`."""
        agreeing = sigmoid(self.logits(tastes))
        weighted = self.loadings * (agreeing * (1 - agreeing))[:, None]
        return self.total(weighted[:, :, None] * self.loadings[:, None, :]) + np.eye(tastes.shape[1])


def likeliest_tastes(answers: Answers, start: Floats | None = None) -> Floats:
    """By Newton's method. The prior keeps the result finite and unique, though a few answers are always separable."""
    tastes = np.zeros((len(answers.starts), answers.loadings.shape[1])) if start is None else start
    loss = answers.loss(tastes)
    for _ in range(MAX_NEWTON_STEPS):
        descent = answers.total(answers.loadings * sigmoid(-answers.logits(tastes))[:, None]) - tastes
        step = np.linalg.solve(answers.precision(tastes), descent[..., None])[..., 0]
        if np.abs(step).max() < TOLERANCE**0.5:  # convergence is quadratic, so this last step is within TOLERANCE
            return tastes + step
        while (worse := (stepped := answers.loss(tastes + step)) > loss * (1 + 1e-12)).any():
            step[worse] /= 2
        tastes, loss = tastes + step, stepped
    return tastes
