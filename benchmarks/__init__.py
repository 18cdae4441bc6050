"""Times tokenyard beside its alternatives. Run `python -m benchmarks --help`."""
