"""A quick share of the random graphs. `scripts/fuzz.py` runs any number."""

import numpy as np
import pytest
from fuzz.graphs import check_trial, make_trial
from fuzz.judge import verdicts
from fuzz.oracles import ORACLES


@pytest.mark.parametrize("first", range(0, 80, 40))
def test_random_graphs_agree_with_the_oracles(first):
    notes = []
    for seed in range(first, first + 40):
        try:
            notes += check_trial(make_trial(seed))
        except Exception as error:
            error.add_note(f"To see it again: python scripts/fuzz.py graphs {seed}")
            raise
    assert notes.count("compared") >= 38


def test_the_judge_sees_one_element_that_is_a_little_off():
    seen = []
    for seed in range(40):
        g = make_trial(seed).g
        name = g.steps[0].outputs[0]
        if (value := g.known[name].copy()).dtype == np.float32 and value.size and not g.is_half:
            assert verdicts(g, {name: value}, ORACLES[::-1]) == {name: None}
            value.flat[0] = np.nan_to_num(value.flat[0], posinf=0, neginf=0) * 1.001 + 0.001
            seen.append(verdicts(g, {name: value}, ORACLES[::-1])[name])
    assert len(seen) > 5
    assert all(seen)
