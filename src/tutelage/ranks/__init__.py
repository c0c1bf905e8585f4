"""The processes that share a job: starting them, watching them and what they tell each other."""
