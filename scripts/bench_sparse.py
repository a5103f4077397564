"""A sparse product on the tile graph, from its CSR arrays to its result. Run by itself, it shows how the time grows."""

import runpy
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import sparse

import ipusim

_EXAMPLE = Path(__file__).parent.parent / "examples" / "sparse_product.py"


def random_matrix(rows: int, entries: int, *, is_skewed: bool = False) -> sparse.csr_array:
    """Its columns are random. Skewed, the lengths of its rows follow a power law, as the degrees of many graphs do."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1, rows + 1) ** -0.7) if is_skewed else np.ones(rows)
    indptr = np.append(0, np.cumsum(random.multinomial(entries, weights / weights.sum())))
    # Small whole numbers add up exactly in any order, so the result must be SciPy's to the bit.
    values = random.integers(-8, 9, entries).astype(np.float32)
    return sparse.csr_array((values, random.integers(0, rows, entries), indptr), shape=(rows, rows))


def sparse_product(rows: int = 100_000, entries: int = 1_000_000, *, is_skewed: bool = False) -> Callable[[], None]:
    """Gives a function that builds the graph for a GC200, compiles it, runs it and compares it with SciPy."""
    add_product = runpy.run_path(str(_EXAMPLE))["sparse_product"]
    matrix = random_matrix(rows, entries, is_skewed=is_skewed)
    x = np.random.default_rng(1).integers(-8, 9, rows).astype(np.float32)
    expected = matrix @ x

    def compile_and_run() -> None:
        graph = ipusim.Graph()
        add_product(graph, matrix.data, matrix.indices, matrix.indptr, rows)
        with ipusim.Session(graph, threads=1) as session:
            np.testing.assert_array_equal(session.run({"x": x})["y"], expected)

    return compile_and_run


if __name__ == "__main__":
    sparse_product(100, 1000)()
    for is_skewed in (False, True):
        for rows in (10_000, 100_000, 1_000_000):
            work, start = sparse_product(rows, 10 * rows, is_skewed=is_skewed), time.perf_counter()
            work()
            kind = "skewed" if is_skewed else "even"
            print(f"{rows:>9,} {kind} rows of 10 entries on average: {time.perf_counter() - start:.2f} s")
