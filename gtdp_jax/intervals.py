"""95% confidence intervals for a mean."""

import functools

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]

_TAIL = 0.025


def of_mean(values: ArrayLike, bounds: Interval | None = None) -> Interval | None:
    """An interval for the mean of independent values. One value alone gives None.

    Values within known `bounds`, such as rates, get Gaffke's interval (see Learned-Miller and
    Thomas, 2019). It assumes nothing else about them, so it holds for two values, for skewed ones
    and for equal ones. For yes-or-no values it is Clopper and Pearson's. The price is width: a few
    values that agree cannot rule out that the next lies at a bound.

    Values without bounds get Student's interval, or None if they are all equal.

    >>> [round(end, 2) for end in of_mean([0, 0], bounds=(0, 1))]
    [0.0, 0.84]
    """
    values = np.sort(np.asarray(values, float))
    if len(values) < 2:
        return None
    if bounds is None:
        return _students(values) if values[0] < values[-1] else None
    # Each end supposes one more value, at the bound that is least favourable to it.
    low, high = bounds
    return _quantile((low, *values), _TAIL), _quantile((*values, high), 1 - _TAIL)


def _students(values: np.ndarray) -> Interval:
    from scipy.special import stdtrit

    half = stdtrit(len(values) - 1, 1 - _TAIL) * values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean() - half), float(values.mean() + half)


@functools.lru_cache(maxsize=1024)
def _quantile(points: tuple[float, ...], level: float) -> float:
    """Of the mean of sorted points under weights that are drawn uniformly from the simplex."""
    from scipy.optimize import brentq

    knots = np.sort(points)

    def excess(mean: float) -> float:
        """The distribution function is the integral of a B-spline, so de Boor's recursion holds."""
        below = (knots <= mean).astype(float)
        for span in range(1, len(knots)):
            first, last = knots[:-span], knots[span:]
            share = np.clip((mean - first) / np.maximum(last - first, 1e-12), 0, 1)
            below = share * below[:-1] + (1 - share) * below[1:]
        return float(below[0]) - level

    if knots[-1] - knots[0] < 1e-9:
        return float(knots[0])
    return float(brentq(excess, knots[0], knots[-1], xtol=1e-9))
