"""The quantizers and the runs of Bop that are recorded from Larq, as (name, keyword arguments)."""

QUANTIZERS = [
    ("SteSign", {}),
    ("SteSign", {"clip_value": 0.5}),
    ("SteSign", {"clip_value": None}),
    ("ApproxSign", {}),
    ("SwishSign", {}),
    ("SwishSign", {"beta": 2.0}),
    ("MagnitudeAwareSign", {}),
    ("MagnitudeAwareSign", {"clip_value": None}),
    ("SteHeaviside", {}),
    ("SteHeaviside", {"clip_value": 1.5}),
    ("SteTern", {}),
    ("SteTern", {"threshold_value": 0.0, "clip_value": None}),
    ("SteTern", {"threshold_value": 0.5, "clip_value": 1.5}),
    ("SteTern", {"ternary_weight_networks": True}),
    *[("DoReFa", {"k_bit": k, "mode": m}) for k in (1, 2, 8) for m in ("activations", "weights")],
    ("NoOp", {"precision": 1}),
]

FUNCTIONS = ["sign", "heaviside", "hard_tanh", "leaky_tanh"]

BOPS = [("Bop", {}), ("Bop", {"threshold": 0.1, "gamma": 0.25})]


def label(name, arguments):
    """The name under which a row's vectors are saved."""
    return f"{name}({','.join(f'{key}={value}' for key, value in arguments.items())})"
