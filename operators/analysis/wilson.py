"""Wilson's interval for a share."""

import math
from statistics import NormalDist


def wilson_interval(total: float, count: int, alpha: float = 0.05) -> tuple[float, float]:
    """Unlike SciPy's, it takes a `total` that is not whole, such as a sum of users' means."""
    z = NormalDist().inv_cdf(1 - alpha / 2)
    half = z * math.sqrt(total * (count - total) / count + z**2 / 4)
    low, high = (float((total + z**2 / 2 + sign * half) / (count + z**2)) for sign in (-1, 1))
    return low if total > 0 else 0.0, high if total < count else 1.0  # rounding can miss the ends
