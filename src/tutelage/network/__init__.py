"""Transformers' networks, run on forests of tokens. Knows nothing of rows or text."""
