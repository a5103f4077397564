"""A quick share of the damaged files. `scripts/fuzz.py` tries any number."""

from collections import Counter

from fuzz.damaged import KINDS, try_file


def test_a_damaged_file_ends_in_a_result_or_an_error(tmp_path):
    ends = Counter()
    for seed in range(32):
        for kind in KINDS:
            try:
                ends[try_file(kind, seed, tmp_path)] += 1
            except BaseException as error:
                error.add_note(f"To see it again: python scripts/fuzz.py {kind} {seed}")
                raise
    assert min(ends["result"], ends["refused"]) > 40
