"""How much the tests try. conftest.py sets this from --thorough, before any test is collected."""

is_thorough = False


def examples(count):
    """For hypothesis: all of them, or half."""
    return count if is_thorough else count // 2
