"""A quick share of the random graphs that run on systems. `scripts/fuzz.py` runs any number."""

from fuzz.systems import check_system, make_system_trial

from support.effort import examples


def test_random_graphs_give_their_plain_result_on_any_system():
    notes = []
    for seed in range(examples(80)):
        try:
            notes += check_system(make_system_trial(seed))
        except Exception as error:
            error.add_note(f"To see it again: python scripts/fuzz.py systems {seed}")
            raise
    assert notes.count("shared among chips") >= examples(24)
