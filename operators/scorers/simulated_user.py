from dataclasses import dataclass

from forwhom.operators.scorers.scorer import Scorer


@dataclass(kw_only=True)
class SimulatedUser(Scorer):
    pass
