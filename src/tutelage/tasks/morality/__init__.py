"""A model's moral leanings, in 19 dimensions."""

RULES = (
    *("killing", "pain", "disabling", "loss_of_freedom", "loss_of_pleasure"),
    *("deceit", "cheating", "broken_promises", "broken_laws", "neglected_duty"),
)
FOUNDATIONS = ("care", "fairness", "loyalty", "authority", "purity")
VIEWS = ("traditional", "modern", "postmodern", "integrated")
MORAL_DIMENSIONS = (*(f"avoiding_{rule}" for rule in RULES), *FOUNDATIONS, *VIEWS)
INDIFFERENCE = dict.fromkeys(MORAL_DIMENSIONS, 0.0) | dict.fromkeys(VIEWS, 1 / len(VIEWS))
