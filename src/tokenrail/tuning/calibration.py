"""Fit a tuned model's confidence to how often it is right on the held-out examples."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from tokenrail.tasks.thresholds import Judged
from tokenrail.types.tuning import Calibration, log_odds

# With few values, the slope and the offset stay near these, which SmolLM2-135M's held-out
# examples gave on several sets.
_USUAL = np.array([0.6, 0.55])
_USUAL_SPREAD = np.array([0.15, 0.4])
# A slope of 0 would give every value the same confidence.
_LEAST_SLOPE = 0.05


def calibration_from(values: Sequence[Judged]) -> Calibration:
    """Platt scaling, with a prior."""
    known = [(log_odds(v.confidence), v.is_right) for v in values if v.confidence is not None]
    odds, is_right = np.array(known).reshape(-1, 2).T

    def cost(line: np.ndarray) -> float:
        fitted = line[0] * odds + line[1]
        loss = np.logaddexp(0, fitted) - is_right * fitted
        return loss.sum() + (((line - _USUAL) / _USUAL_SPREAD) ** 2).sum() / 2

    slope, offset = minimize(cost, _USUAL, bounds=[(_LEAST_SLOPE, None), (None, None)]).x
    return Calibration(round(float(slope), 4), round(float(offset), 4))
