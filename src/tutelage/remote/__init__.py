"""Servers that speak OpenAI's protocol: reaching, pacing, paying for and starting them."""
