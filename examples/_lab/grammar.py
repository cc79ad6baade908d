"""Rows made by a program. Each prompt has 64 right answers and no others, so a wrong one can be told exactly.

    mouse red barn  ->  a scarlet mouse squeaks by the hay.
                        a ruby mouse hides by the ladder.

The colour, the animal and the place each allow four words. So a good teacher is unsure of those three tokens, and its
distribution shows all four choices, where a reference shows one.
"""

import random
from itertools import product
from math import prod

_ODDS = (8, 4, 2, 1)  # of each four words
_SHADES = {
    "red": "scarlet crimson ruby cherry",
    "blue": "navy azure cobalt indigo",
    "green": "olive emerald lime jade",
    "yellow": "golden lemon amber mustard",
    "brown": "chestnut tan bronze coffee",
    "grey": "silver slate smoky pewter",
    "white": "snowy ivory pearly cream",
    "black": "jet inky ebony sooty",
    "pink": "rosy coral salmon peach",
    "purple": "violet lilac plum mauve",
}
_ACTIONS = {
    "mouse": "squeaks nibbles hides scurries",
    "goose": "honks waddles hisses flaps",
    "wolf": "howls prowls snarls hunts",
    "sheep": "bleats grazes wanders chews",
    "cat": "purrs naps stretches pounces",
    "dog": "barks digs pants sniffs",
    "owl": "hoots blinks swoops perches",
    "frog": "croaks hops leaps squats",
    "horse": "neighs trots gallops snorts",
    "bee": "buzzes hums hovers stings",
}
_SPOTS = {
    "barn": "hay ladder trough loft",
    "garden": "roses hedge shed tulips",
    "forest": "oak pine ferns stump",
    "river": "reeds bridge ford weir",
    "beach": "dunes waves shells pier",
    "town": "bakery church market school",
    "park": "bench pond swings fountain",
    "kitchen": "stove sink fridge table",
    "mountain": "cliff summit glacier cave",
    "field": "wheat fence scarecrow tractor",
}


def make_answers() -> dict[str, list[str]]:
    """Each prompt's right answers, in the order of a draw by their odds. So the likely ones tend to come first."""
    rng = random.Random(0)
    odds = [prod(three) for three in product(_ODDS, repeat=3)]
    answers = {}
    for animal, colour, place in product(_ACTIONS, _SHADES, _SPOTS):
        choices = product(_SHADES[colour].split(), _ACTIONS[animal].split(), _SPOTS[place].split())
        right = [f"a {shade} {animal} {action} by the {spot}." for shade, action, spot in choices]
        waits = map(rng.expovariate, odds)
        answers[f"{animal} {colour} {place}"] = [answer for _, answer in sorted(zip(waits, right, strict=True))]
    return answers
