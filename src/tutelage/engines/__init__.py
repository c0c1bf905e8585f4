"""Engines, which turn prompts' tokens into answers' tokens."""
