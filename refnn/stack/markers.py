"""What stands in a tree of weights or state where there are no arrays."""

EMPTY_WEIGHTS: tuple[()] = ()
"""The weights of a layer that has none."""
EMPTY_STATE: tuple[()] = ()
"""The state of a layer that has none."""
GET_WEIGHTS_FROM_CACHE = {"__marker_for_cached_weights_": ()}
"""Stands for a shared layer's weights at each use after the first."""
GET_STATE_FROM_CACHE = {"__marker_for_cached_state_": ()}
"""Stands for a shared layer's state at each use after the first."""

MARKERS = {"weights": GET_WEIGHTS_FROM_CACHE, "state": GET_STATE_FROM_CACHE}
