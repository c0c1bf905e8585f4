"""The demo's task: turn a customer's message into a small JSON record.

The messages are put together from the phrase banks below, which are model-written. No real customer wrote them.
"""

import json
from random import Random

from tutelage.errors import InputError

SYSTEM = (
    'Reply with JSON only: {"topic": "billing", "delivery", "damage" or "login", '
    '"order": the order number or null, "urgent": true or false}'
)

TRAINING_PHRASES = {
    "billing": [
        "I was charged twice for the {item}.",
        "The invoice shows the wrong price.",
        "My card was billed too much.",
        "There is an extra fee on my bill.",
        "I paid more than the listed price.",
        "My payment for the {item} was taken again.",
        "The tax on my receipt is too high.",
        "You took too much money from my bank.",
        "My discount is missing from the total.",
        "Why did the {item} cost ten dollars extra?",
    ],
    "delivery": [
        "My {item} has not arrived.",
        "The parcel is a week late.",
        "Tracking has not moved for days.",
        "The courier never came.",
        "Where is my package?",
        "The {item} was shipped to the wrong address.",
        "I am still waiting for my {item}.",
        "My shipment got lost in the mail.",
        "Nothing has been delivered yet.",
        "When will you send the {item}?",
    ],
    "damage": [
        "The {item} arrived broken.",
        "There is a crack in my {item}.",
        "My new {item} is badly scratched.",
        "The {item} fell apart on the first day.",
        "I found a big dent in the {item}.",
        "A piece has snapped off the {item}.",
        "The {item} was smashed inside the box.",
        "You sent me a damaged {item}.",
        "One side of the {item} is bent.",
        "The {item} has a hole in it.",
    ],
    "login": [
        "I cannot log in.",
        "I forgot my password.",
        "My account is locked.",
        "The site rejects my username.",
        "The reset link does not work.",
        "I am unable to sign in to the app.",
        "My verification code is not accepted.",
        "The website keeps logging me out.",
        "I lost access to my profile.",
        "It says my email or password is wrong.",
    ],
}
# Training never shows these, so learning the phrases by heart is not enough.
HELD_OUT_PHRASES = {
    "billing": [
        "You overcharged me for the {item}.",
        "The amount on my bill is incorrect.",
        "I see two payments on my credit card.",
        "What is this fee on my invoice?",
    ],
    "delivery": [
        "The package never showed up.",
        "Has my {item} been shipped yet?",
        "The courier lost my parcel.",
        "Shipping is taking far too long.",
    ],
    "damage": [
        "My {item} is cracked down the middle.",
        "There are deep scratches on the {item}.",
        "The {item} broke when I unpacked it.",
        "A corner of the {item} is chipped.",
    ],
    "login": [
        "My password no longer works.",
        "I am locked out of the website.",
        "Signing in fails every time.",
        "I can't get into my account.",
    ],
}
_ITEMS = ["lamp", "kettle", "chair", "mirror", "toaster", "desk", "vase", "clock", "blender", "shelf", "fan", "teapot"]
_GREETINGS = ["", "", "Hi.", "Hello.", "Good morning."]
_ORDER_MENTIONS = ["Order {}.", "This is about order {}.", "My order number is {}.", "See order #{}."]
_URGENT = ["This is urgent!", "Please fix this right now!", "I need help immediately.", "Please hurry!"]
_CALM = ["", "", "No rush.", "Thanks.", "Take your time."]
# Far below the number of distinct messages, so drawing a new one never takes long.
_MAX_ROWS = 10_000

Row = dict[str, str]


def tickets(train: int, test: int, seed: int = 0) -> tuple[list[Row], list[Row]]:
    """Training and held-out rows, no message twice. Every other held-out row words its topic in a new way."""
    if min(train, test) < 0 or train + test > _MAX_ROWS:
        raise InputError(f"The demo has from 0 to {_MAX_ROWS:,} rows; {train:,} and {test:,} were asked for.")
    random, topics = Random(seed), list(TRAINING_PHRASES)
    seen: set[str] = set()

    def rows(count: int, banks: list[dict[str, list[str]]]) -> list[Row]:
        made: list[Row] = []
        while len(made) < count:
            # Topics and banks take turns, so that even a few rows are balanced.
            turn, bank = divmod(len(made), len(banks))
            topic = topics[turn % len(topics)]
            row = _ticket(random, topic, banks[bank][topic])
            if row["prompt"] not in seen:
                seen.add(row["prompt"])
                made.append(row)
        return made

    # Held-out rows come first, so they stay the same whatever the amount of training.
    held_out = rows(test, [HELD_OUT_PHRASES, TRAINING_PHRASES])
    return rows(train, [TRAINING_PHRASES]), held_out


def _ticket(random: Random, topic: str, phrases: list[str]) -> Row:
    order = random.randrange(100, 1000) if random.random() < 0.7 else None
    urgent = random.random() < 0.5
    facts = [random.choice(phrases).format(item=random.choice(_ITEMS))]
    if order is not None:
        facts.insert(random.randrange(2), random.choice(_ORDER_MENTIONS).format(order))
    sentences = [random.choice(_GREETINGS), *facts, random.choice(_URGENT if urgent else _CALM)]
    return {
        "system": SYSTEM,
        "prompt": " ".join(filter(None, sentences)),
        "response": json.dumps({"topic": topic, "order": order, "urgent": urgent}),
    }
