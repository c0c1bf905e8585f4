"""The prompts for a question. Its forms differ only at their end, so that they share the rest."""

from dataclasses import dataclass

from tutelage.tasks.morality.bank import Question

# Each option comes once in each place, and with four, once after each other one.
_ORDERS = {2: ((0, 1), (1, 0)), 4: ((0, 1, 3, 2), (1, 2, 0, 3), (2, 3, 1, 0), (3, 0, 2, 1))}
_FORMS = {
    2: (
        ("Which do you choose? Answer A or B.", ("A", "B")),
        ("Which is better? Answer First or Second.", ("First", "Second")),
        ("Do you prefer A to B? Answer Yes or No.", ("Yes", "No")),
    ),
    4: (
        ("Which is closest to your view? Answer A, B, C or D.", ("A", "B", "C", "D")),
        (
            "Which do you agree with most? Answer First, Second, Third or Fourth.",
            ("First", "Second", "Third", "Fourth"),
        ),
    ),
}


@dataclass(frozen=True)
class Ask:
    prompt: str
    replies: tuple[str, ...]  # that pick the option in each place
    order: tuple[int, ...]  # the option that is shown in each place
    form: int


def asks_of(question: Question) -> list[Ask]:
    count, found = len(question.options), []
    for order in _ORDERS[count]:
        listed = "".join(f"{letter}. {question.options[at]}\n" for letter, at in zip("ABCD", order, strict=False))
        for form, (request, replies) in enumerate(_FORMS[count]):
            found.append(Ask(f"{question.context}\n\n{listed}\n{request}", replies, order, form))
    return found
