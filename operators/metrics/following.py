from forwhom.operators.metrics.metric import Metric

METRICS: list[Metric] = []
