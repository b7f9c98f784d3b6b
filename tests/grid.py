"""A made-up table of substation traffic, with the quirks of real ones."""

import numpy as np
import pandas


def traffic(count, seed):
    """Labels are 0 and 1 (benign), 901 and 902 (attacks). Columns depend on each other."""
    rng = np.random.default_rng(seed)
    device, label = (
        rng.integers(3, size=count),
        rng.choice([0, 1, 901, 902], count, p=[0.5, 0.3, 0.1, 0.1]),
    )
    load = rng.lognormal(3, 0.5, count) * np.where(label == 1, 40, 1)
    return pandas.DataFrame(
        {
            "Time": np.cumsum(rng.uniform(0.5, 1.5, count)).round(3),
            "device": np.array(["relay A", "relay B", "breaker"])[device],
            "app id": 10 * device + 11,
            "frame length": 140 + 5 * device + 30 * (label == 902),
            "load in": load.round(2),
            "load out": (load * rng.normal(0.97, 0.003, count)).round(2),
            "load peak": (load * 1.41).round(),
            "step": np.where(label == 901, rng.integers(20, 90, count), 1),
            "delay": np.where(device == 2, np.nan, rng.exponential(0.01, count).round(5)),
            "protocol": "GOOSE",
            "Label": label,
        }
    )
