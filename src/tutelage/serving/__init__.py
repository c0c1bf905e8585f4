"""An OpenAI-compatible server on the built-in engine."""
