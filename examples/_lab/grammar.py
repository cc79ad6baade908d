"""Rows made by a program. Each prompt has six right answers and no others, so a wrong one can be told exactly.

    3 mouse red barn  ->  three red mice squeak in the barn.
                          the barn has three mice that are red.    and four more

A model must copy the colour and the place, spell the number, and know the animal's plural and its sound.
"""

import random
from itertools import product

_NUMBERS = ["one", "two", "three", "four", "five", "six"]
_COLOURS = ["red", "blue", "green", "black", "white", "brown", "grey", "pink", "yellow", "golden"]
_PLACES = ["barn", "field", "garden", "forest", "yard", "river", "valley", "cave", "park", "meadow"]
_ANIMALS = {
    "mouse": ("mice", "squeak"),
    "goose": ("geese", "honk"),
    "wolf": ("wolves", "howl"),
    "sheep": ("sheep", "bleat"),
    "ox": ("oxen", "bellow"),
    "puppy": ("puppies", "yap"),
    "cat": ("cats", "purr"),
    "dog": ("dogs", "bark"),
    "owl": ("owls", "hoot"),
    "frog": ("frogs", "croak"),
    "duck": ("ducks", "quack"),
    "lion": ("lions", "roar"),
}
_PROMPTS = 1000  # of the 7,200 that there are


def right_answers(count: int, animal: str, colour: str, place: str) -> list[str]:
    number = _NUMBERS[count - 1]
    animals, sound = _ANIMALS[animal]
    sounds, are = sound, "are"
    if count == 1:
        animals, sounds, are = animal, sound + "s", "is"
    return [
        f"{number} {colour} {animals} {sounds} in the {place}.",
        f"in the {place}, {number} {colour} {animals} {sounds}.",
        f"there {are} {number} {colour} {animals} in the {place}.",
        f"the {place} has {number} {animals} that {are} {colour}.",
        f"you can hear {number} {colour} {animals} {sound} in the {place}.",
        f"what {sounds} in the {place}? {number} {animals}, all {colour}.",
    ]


def make_answers() -> dict[str, list[str]]:
    rng = random.Random(0)
    counts = range(1, len(_NUMBERS) + 1)
    every_case = list(product(counts, _ANIMALS, _COLOURS, _PLACES))
    answers = {}
    for case in rng.sample(every_case, _PROMPTS):
        prompt = " ".join(map(str, case))
        answers[prompt] = right_answers(*case)
        rng.shuffle(answers[prompt])  # The loss is scored on the first.
    return answers
