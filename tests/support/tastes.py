"""Simulated users with known weights on five bases. A response is a text that spells its five features."""

import zlib
from dataclasses import dataclass

import numpy as np

BASES, WIDTH = 5, 64
HISTORY_UNTIL = "2024-06-01"
_ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]


@dataclass
class Simulated:
    mean: np.ndarray
    weights: np.ndarray  # user, base
    pairs: np.ndarray  # user, question, chosen or rejected, base

    @property
    def differences(self):
        return self.pairs[:, :, 0] - self.pairs[:, :, 1]

    def accuracy(self, weights, questions):
        """Each user's, on that slice of their pairs."""
        return ((self.differences[:, questions] * np.reshape(weights, (-1, 1, BASES))).sum(2) > 0).mean(1)

    def votes(self, history):
        """A log in the format `votes`, where each user's first `history` questions come before HISTORY_UNTIL."""
        return [
            {
                "user_id": f"u{user}",
                "prompt": f"question {question} of u{user}",
                "a": " ".join(map(str, chosen)),
                "b": " ".join(map(str, rejected)),
                "winner": "a",
                "time": "2024-01-01" if question < history else "2024-12-01",
                "side": "with" if self.weights[user] @ self.mean > 0 else "against",
            }
            for user, pairs in enumerate(self.pairs.tolist())
            for question, (chosen, rejected) in enumerate(pairs)
        ]


def simulate(seed, users, questions, spread=2):
    """Standard normal features, weights around a mean of norm 2, and logistic answers."""
    rng = np.random.default_rng(seed)
    mean = rng.normal(size=BASES)
    mean *= 2 / np.linalg.norm(mean)
    weights = mean + spread * rng.normal(size=(users, BASES))
    pairs = rng.normal(size=(users, questions, 2, BASES)).round(4)
    logits = np.einsum("uqb,ub->uq", pairs[:, :, 0] - pairs[:, :, 1], weights)
    second_wins = logits + rng.logistic(size=logits.shape) < 0
    pairs[second_wins] = pairs[second_wins][:, ::-1]
    return Simulated(mean, weights, pairs)


def base(requests, index):
    """A scorer that gives one known feature."""
    return [[float(text.split()[index]) for text in request.candidates] for request in requests]


def hide(features, rng):
    """Among 59 others of the same size that nobody cares about, and turned so that no coordinate is one of them."""
    return np.concatenate([features, rng.normal(size=(*features.shape[:-1], WIDTH - BASES))], -1) @ _ROTATION


def embed(texts):
    """An embedding in which the bases have to be found. Any other text has none."""
    return [
        hide(np.array(text.split(), float), np.random.default_rng(zlib.crc32(text.encode())))
        if len(text.split()) == BASES
        else None
        for text in texts
    ]
