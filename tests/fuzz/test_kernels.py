"""A quick share of the random calls of kernels. `scripts/fuzz.py` runs any number."""

import pytest
from fuzz.kernels import check_kernel, make_kernel_trial

from support.effort import examples
from support.kernels import on_host


@pytest.mark.parametrize(("host", "first", "count"), [("own", 0, 300), ("wide", 1000, 60), ("oldest", 2000, 60)])
def test_kernels_give_the_bits_of_their_definitions_and_stay_inside_their_operands(host, first, count):
    with on_host(host):
        for seed in range(first, first + examples(count)):
            try:
                check_kernel(make_kernel_trial(seed))
            except Exception as error:
                error.add_note(f"To see it again: python scripts/fuzz.py kernels {seed}")
                raise
