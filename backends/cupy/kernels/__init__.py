"""The CUDA sources, which sources.py reads."""
