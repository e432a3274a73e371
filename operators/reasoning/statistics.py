"""What a user's past says of each of their factors. It is counted here, never asked of a model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

POSITIVE, NEUTRAL, NEGATIVE, NO_EFFECT = "positive", "neutral", "negative", "no effect"
POLARITIES = (POSITIVE, NEUTRAL, NEGATIVE)


@dataclass
class Observation:
    """One text that the user wrote or reacted to. A past choice is two of them: the chosen, and the rejected."""

    answer: str | None = None  # where it is one of a few: a class, a rating, chosen or rejected
    features: list[str] = field(default_factory=list)
    effects: dict[str, str] = field(default_factory=dict)  # of each feature on an open answer


@dataclass
class Factor:
    coverage: int = 0  # the observations that have a feature of this factor, however many
    answers: Counter[str] = field(default_factory=Counter)  # among those
    judged: int = 0  # those in which the effect of such a feature is known
    influenced: int = 0  # those in which one had an effect
    effects: Counter[str] = field(default_factory=Counter)  # of the single features that had one

    @property
    def propensity(self) -> dict[str, float]:
        """Each answer's share, the commonest first."""
        ranked = sorted(self.answers, key=lambda answer: (-self.answers[answer], answer))
        return {answer: self.answers[answer] / self.answers.total() for answer in ranked}

    @property
    def influence(self) -> float | None:
        return self.influenced / self.judged if self.judged else None

    @property
    def polarity(self) -> dict[str, float]:
        return {way: self.effects[way] / self.effects.total() for way in POLARITIES} if self.effects else {}


def count_factors(observations: Sequence[Observation], factor_of: Mapping[str, str]) -> dict[str, Factor]:
    """The widest first. A feature of no factor counts nowhere, and a factor with no feature is left out."""
    factors: dict[str, Factor] = {}
    for observation in observations:
        for name in {factor_of[feature] for feature in observation.features if feature in factor_of}:
            effects = [way for feature, way in observation.effects.items() if factor_of.get(feature) == name]
            felt = [way for way in effects if way != NO_EFFECT]
            factor = factors.setdefault(name, Factor())
            factor.coverage += 1
            factor.answers.update([] if observation.answer is None else [observation.answer])
            factor.judged += bool(effects)
            factor.influenced += bool(felt)
            factor.effects.update(felt)
    return dict(sorted(factors.items(), key=lambda named: (-named[1].coverage, named[0])))


def what_mattered(observations: Sequence[Observation], factor_of: Mapping[str, str]) -> list[set[str]]:
    """For each observation, the features that bore on its answer.

    For an open answer, those judged to have had an effect. For a discrete one, those whose factor makes that answer
    likelier than it is for this user at large. For a post, which has no answer, those of any factor.
    """
    factors = count_factors(observations, factor_of)
    usual = Counter(observation.answer for observation in observations if observation.answer is not None)

    def mattered(observation: Observation, feature: str) -> bool:
        if observation.effects:
            return observation.effects.get(feature, NO_EFFECT) != NO_EFFECT
        if feature not in factor_of or (answer := observation.answer) is None:
            return feature in factor_of
        answers = factors[factor_of[feature]].answers
        return answers[answer] * usual.total() > usual[answer] * answers.total()

    return [{feature for feature in one.features if mattered(one, feature)} for one in observations]
