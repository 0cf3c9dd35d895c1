"""Tasks that need no data: a needle in a haystack, and repeatability."""

import random
from collections.abc import Awaitable, Callable

from remask.evaluation.problems import Problem, Task, chat

DEPTHS = 5
RUNS = 10

_KINDS = 12  # different sentences in the haystack
_ROOM = 48  # tokens of the context that are left for the answer
_SUBJECTS = ["The baker", "A sailor", "Our neighbour", "The old teacher", "A child", "The farmer"]
_DEEDS = ["painted", "repaired", "looked at", "walked past", "sold", "cleaned", "forgot"]
_OBJECTS = ["the fence", "a blue boat", "the stairs", "an apple cart", "the gate", "a small shed"]
_TIMES = ["at dawn", "before lunch", "in the rain", "last winter", "after the fair"]


async def needle(length: int, depths: int, count: Callable[[Problem], Awaitable[int]]) -> Task:
    """`count` asks the server for a prompt's token count. Two counts give a line's size."""
    short, long = [await count(_hidden(lines, 0, 0)) for lines in (0, _KINDS)]
    lines = max(int(0.98 * (length - _ROOM - short) * _KINDS / max(long - short, _KINDS)), 0)
    places = [round(lines * n / max(depths - 1, 1)) for n in range(depths)]
    return Task(f"needle-{length}", [_hidden(lines, at, n) for n, at in enumerate(places)])


def repeatability() -> Task:
    """Repeats one seeded, sampled request among other requests of varied sizes."""
    problems, chance = [], random.Random(0)
    for run in range(RUNS):
        options = {"temperature": 0.8, "seed": 1, "max_tokens": 64}
        problems.append(chat("Tell a short story about a lighthouse.", bool, **options))
        for other in (2 * run, 2 * run + 1):
            text = " ".join(_sentence(chance) for _ in range(chance.randint(1, 6)))
            options |= {"seed": 2 + other, "max_tokens": chance.randint(8, 64)}
            problems.append(chat(f"Go on with this story: {text}", None, **options))
    return Task("repeatability", problems, by_agreement=True)


def _hidden(lines: int, place: int, seed: int) -> Problem:
    chance = random.Random(0)
    hay = [_sentence(chance) for _ in range(_KINDS)]  # the same that `needle` measured
    text = [each for _ in range(lines // _KINDS + 1) for each in chance.sample(hay, _KINDS)][:lines]
    code = str(random.Random(seed).randint(10000, 99999))
    text.insert(place, f"The secret code is {code}.")
    question = f"{' '.join(text)}\n\nWhat is the secret code in the text above?"
    return chat(question, lambda answer: code in answer, max_tokens=24)


def _sentence(chance: random.Random) -> str:
    return " ".join(map(chance.choice, (_SUBJECTS, _DEEDS, _OBJECTS, _TIMES))) + "."
