"""The cases: pytest tests that use public names only, a file for each chapter of the spec."""
