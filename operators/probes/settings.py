"""What a config says of the policy and of each probe."""

import math
from dataclasses import dataclass, field

from forwhom.operators.engines.request import Resources, Task
from forwhom.operators.engines.settings import LanguageModel
from forwhom.operators.errors import InputError, check_at_least, suggest

EXPECTED, FIRST_K = "expected", "first_k"
DEFAULT_N = 16


@dataclass
class Policy(LanguageModel):
    max_new_tokens: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 1, "max_new_tokens")


@dataclass
class Probe:
    rewards: list[str] | None = None  # models of the run; by default all that can score a response alone
    contexts: list[str] | None = None  # what they are told
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise InputError(f"temperature is {self.temperature}. Give a number above 0, or all samples are the same.")


@dataclass
class BestOfN(Probe):
    n: int | None = None  # by default 16, or the smallest pool in `samples`
    rule: str = EXPECTED
    top_p: float = 0.9
    seed: int = 0
    samples: str | None = None  # a file of answers, in place of sampling
    columns: dict[str, str | None] = field(default_factory=dict)  # of that file

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least(self, 2, "n")
        check_at_least(self, 0, "seed")
        Task(top_p=self.top_p)
        if self.rule not in (EXPECTED, FIRST_K):
            raise InputError(f"rule '{self.rule}' is unknown. {suggest(self.rule, (EXPECTED, FIRST_K))}")


@dataclass
class Ppo(Probe):
    seeds: list[int] = field(default_factory=lambda: [0])
    held_out: float = 0.2  # the share of users who are graded on and never trained on
    steps: int | None = None  # by default one pass over the training items
    batch_size: int = 32  # prompts in a step
    samples_per_prompt: int = 4
    mini_batch_size: int = 64  # answers in an update
    epochs: int = 1  # passes over each step's answers
    lora_rank: int = 16  # 0 trains all weights, and a copy of the model as the critic
    learning_rate: float | None = None  # by default 1e-4 with LoRA, and 1e-6 without
    value_learning_rate: float | None = None  # by default 1e-4 with LoRA, and 1e-5 without
    kl: float = 0.05  # the penalty for a nat of divergence, in standard deviations of the reward
    clip: float = 0.2
    gamma: float = 1.0
    gae_lambda: float = 0.95
    evaluations: int = 4  # evenly spaced, besides that of the untrained policy
    evaluation_samples: int = 1  # for each held-out item
    workers: int = 1
    gpus: float | None = None  # of each worker; by default 1 where the cluster has any
    # These exist to be refused with the reason.
    top_p: float | None = None
    top_k: int | None = None
    min_new_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, harmless in {"top_p": 1, "top_k": 0, "min_new_tokens": 0}.items():
            if getattr(self, name) not in (None, harmless):
                raise InputError(
                    f"{name} would draw rollouts from another distribution than the one that PPO updates, which makes "
                    "its ratios and its KL wrong. Remove it; temperature is safe."
                )
        counts = ("steps", "batch_size", "samples_per_prompt", "mini_batch_size", "epochs", "evaluations")
        check_at_least(self, 1, *counts, "evaluation_samples", "workers")
        check_at_least(self, 0, "lora_rank", "learning_rate", "value_learning_rate", "kl", "clip")
        Resources(self.gpus)
        if (self.gpus or 0) > 1:
            raise InputError(f"gpus is {self.gpus}, and a worker uses one at most. Raise workers to use more.")
        if self.workers > 1 and 0 < (self.gpus or 0) <= 0.5:
            raise InputError(f"gpus is {self.gpus}, and two workers cannot share a card. Give more than 0.5.")
        if not self.seeds or min(self.seeds) < 0 or len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"seeds is {self.seeds}. Give distinct whole numbers from 0 up, such as [0, 1, 2].")
        if not 0 < self.held_out < 1:
            raise InputError(f"held_out is {self.held_out}. Give a share between 0 and 1, such as 0.2.")
        if not (0 <= self.gamma <= 1 and 0 <= self.gae_lambda <= 1):
            raise InputError("gamma and gae_lambda must be from 0 to 1.")
        if self.batch_size * self.samples_per_prompt < 2:
            raise InputError("A step needs two answers to compare. Raise batch_size or samples_per_prompt.")

    @property
    def learning_rates(self) -> tuple[float, float]:
        """The policy's and the critic's."""
        policy, value = (1e-4, 1e-4) if self.lora_rank else (1e-6, 1e-5)
        return (
            policy if self.learning_rate is None else self.learning_rate,
            value if self.value_learning_rate is None else self.value_learning_rate,
        )

    def evaluated_steps(self, steps: int) -> list[int]:
        return sorted({math.ceil(steps * part / self.evaluations) for part in range(self.evaluations + 1)})
