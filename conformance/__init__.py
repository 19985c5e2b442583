"""The conformance suite: a spec in numbered clauses, cases that check them, and their runner."""
