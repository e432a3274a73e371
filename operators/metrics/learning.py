"""Accuracy after a number of a user's answers, which is the outcome's `step`. Step 0 is the pooled model."""

from forwhom.operators.metrics.metric import Measured, Metric

CHOSEN, RANDOM = "accuracy_chosen", "accuracy_random"

METRICS: list[Metric] = [Measured(CHOSEN), Measured(RANDOM)]
