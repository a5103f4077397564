"""A quick share of the random graphs that run in parts. `scripts/fuzz.py` runs any number."""

from fuzz.batches import check_in_parts, make_batch_trial


def test_random_graphs_give_the_whole_batchs_result_or_are_rightly_refused():
    notes = []
    for seed in range(120):
        try:
            notes += check_in_parts(make_batch_trial(seed))
        except Exception as error:
            error.add_note(f"To see it again: python scripts/fuzz.py batches {seed}")
            raise
    assert notes.count("ran as the whole batch does") >= 50
    assert [note for note in notes if "seem independent" in note] == []
