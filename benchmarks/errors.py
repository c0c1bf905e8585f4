class BenchmarkError(Exception):
    """A job could not be measured. The message says why."""
