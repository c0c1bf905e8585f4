"""The training jobs: seconds for a step, beside TRL and transformers."""
