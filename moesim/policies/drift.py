"""Whether the traffic has changed: a test of recent requests against those that a policy learned from.

A request's tokens are alike, so the evidence is counted in requests.
"""

from typing import Literal

import numpy as np

from moesim.policies.history import History
from moesim.trace import Trace

Evidence = Literal["ids", "variance"]

FEWEST_REQUESTS = 8  # to judge recent traffic by
FALSE_ALARMS = 0.002  # of each test
_MOST_REQUESTS = 256  # on each side: the last ones


def by_request(trace: Trace, rows: np.ndarray) -> History:
    """The tokens at `rows`, as a run for each request. As in a profile, prompts count only if there is nothing else."""
    rows = np.unique(rows)
    requests = trace.bounds.searchsorted(rows, "right") - 1
    if (decode := rows >= trace.bounds[requests] + trace.prompt_tokens[requests]).any():
        rows, requests = rows[decode], requests[decode]
    return History(trace, np.split(rows, np.flatnonzero(np.diff(requests)) + 1) if len(rows) else [])


def has_changed(known: History, recent: History, evidence: Evidence) -> bool:
    """By the experts' loads, or by the routers' variance. Traffic is new to a history of under two requests."""
    return known.count < 2 or p_value(*(_totals(each, evidence) for each in (known, recent))) < FALSE_ALARMS


def p_value(these: np.ndarray, those: np.ndarray) -> float:
    """The chance of means this far apart, from one kind of traffic. A row is a request's tokens, and then its sums.

    It is Welch's test, with Box's degrees of freedom for many features.
    """
    from scipy.special import fdtrc  # it is slow to load

    (mean, errors), (other, others) = _mean_and_errors(these), _mean_and_errors(those)
    distance, variances = np.square(mean - other).sum(), np.array([np.square(each).sum() for each in (errors, others)])
    if not variances.sum():
        return float(not distance)
    products = np.square((both := np.vstack([errors, others])) @ both.T)
    np.fill_diagonal(products, 0)  # a request's product with itself would count every direction as few
    features = np.clip(variances.sum() ** 2 / (products.sum() + 1e-300), 1, len(mean))
    requests = variances.sum() ** 2 / (variances**2 / [len(errors) - 1, len(others) - 1]).sum()
    return float(fdtrc(features, features * requests, distance / variances.sum()))


def _mean_and_errors(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over tokens `[features]`, and each request's part in its standard error `[requests, features]`."""
    tokens, sums = totals[:, :1], totals[:, 1:]
    mean = sums.sum(axis=0) / tokens.sum()
    return mean, (sums - tokens * mean) / np.sqrt(tokens.sum() * (tokens.sum() - tokens))


def _totals(history: History, evidence: Evidence) -> np.ndarray:
    runs = history.runs()[-_MOST_REQUESTS:]
    sums = [run.loads.ravel() if evidence == "ids" else run.log_variance.sum(dtype=np.float64) for run in runs]
    return np.column_stack([[run.tokens for run in runs], sums])
