"""The one training loop, and what it runs on. Knows nothing of which stage it is training."""
