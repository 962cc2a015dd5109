"""Prompts whose continuation depends on their early tokens, so that a wrong cache shows."""

import random

NAMES = ["Ada", "Boris", "Chen", "Dara", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Juno"]
THINGS = ["lantern", "violin", "compass", "teapot", "ladder", "saddle", "mirror", "anchor", "basket", "helmet"]


def varied_prompts(count):
    rng = random.Random(0)

    def prompt(kind):
        names, things = rng.sample(NAMES, 6), rng.sample(THINGS, 6)
        a, b = rng.randrange(11, 99), rng.randrange(2, 9)
        codes = " ".join(f"{name}'s code is {rng.randrange(1000, 9999)}." for name in names[: rng.randrange(2, 7)])
        return [
            f"{codes} Again, {names[0]}'s code is",
            f"{names[0]} lost a {things[0]}, and {names[1]} lost a {things[1]}. The next day {names[0]} found the",
            f"def count_{things[0]}s(items, limit={a}):\n    ",
            f"{a}, {a + b}, {a + 2 * b}, {a + 3 * b},",
            f"Liste für {names[0]} — {', '.join(things)} 🙂\nListe für {names[0]} —",
        ][kind]

    return [prompt(number % 5) for number in range(count)]
