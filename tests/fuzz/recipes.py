"""The table of ways to add an operator to a random graph."""

from fuzz.oracles import NoAnswerError

#: Pairs of an operator and a function of a builder, that operator and its main input.
RECIPES = []


def recipe(types, weight=1):
    def register(function):
        RECIPES.extend((op_type, function) for op_type in types.split() for _ in range(weight))
        return function

    return register


def require(condition):
    if not condition:
        raise NoAnswerError


def grow(g, count):
    """Adds so many operators, each mostly on the latest tensor."""
    for _ in range(40 * count):
        sizes = {name: len(getattr(g, name)) for name in ("steps", "values", "leaves", "disputed")}
        names = {*g.feeds, *g.constants}
        op_type, function = g.random.choice(RECIPES)
        try:
            function(g, op_type, g.values[-1] if g.chance(0.8) else g.choose(*g.values))
        except NoAnswerError:
            for name, size in sizes.items():
                del getattr(g, name)[size:]
            for name in {*g.feeds, *g.constants} - names:
                g.feeds.pop(name, None)
                g.constants.pop(name, None)
        else:
            if not (count := count - 1):
                return
