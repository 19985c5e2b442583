"""Scripts that record the files in `vectors/` from the real JAX, Haiku and Optax.

Nothing else in refnn imports those. To record again, install them and run a script by its name:

    pip install jax==0.10.2 dm-haiku==0.0.17 optax
    python -m refnn.conformance.recording.models
"""
