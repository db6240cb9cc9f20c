"""A model that an app keeps in another file's globals."""

import mlx.nn as nn

network, gain = nn.Linear(4, 4), 2.0


def run(x):
    return gain * network(x)
