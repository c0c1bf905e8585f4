"""The work behind each of `Model`'s methods."""
