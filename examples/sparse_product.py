"""A sparse matrix times a vector, with one vertex for each row. The exchange brings each tile its elements of x.

Run it with `ipusim run examples/sparse_product.py:build`, or with Python (add `ray` for that backend).
"""

import sys

import numpy as np

import ipusim

ROWS = 2000


def dot(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    return (values * x).sum(axis=-1)


def cycles(values: tuple[int, ...], x: tuple[int, ...]) -> float:
    """A guess: setting up a row, and a multiply-add for each entry."""
    return 10 + 2 * values[0]


def sparse_product(
    graph: ipusim.Graph, values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, width: int
) -> None:
    """Adds y = A x, for a matrix in CSR form that has `width` columns."""
    x, y = graph.input("x", width), graph.variable(len(indptr) - 1, name="y")
    # Rows go to tiles in order, so that each tile has about the same work.
    work = np.cumsum(10 + 2 * np.diff(indptr))
    graph.set_tile_mapping(y, (work - 1) * graph.target.tiles // work[-1])

    rows = ipusim.Ragged(graph.constant(values, name="values"), indptr), ipusim.Ragged(x[columns], indptr)
    compute_set = graph.compute_set("rows")
    compute_set.add_vertices(ipusim.Vertex(dot, cycles, vectorized=True), *rows, out=y)
    graph.add(ipusim.Execute(compute_set))
    graph.output("y", y)


def matrix() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    indptr = np.append(0, np.cumsum(random.integers(0, 20, ROWS)))
    return random.standard_normal(indptr[-1], np.float32), random.integers(0, ROWS, indptr[-1]), indptr


def build(graph: ipusim.Graph) -> None:
    sparse_product(graph, *matrix(), ROWS)


if __name__ == "__main__":
    with ipusim.Session(build, backend="ray" if "ray" in sys.argv else "local") as session:
        inputs = session.random_inputs()
        outputs = session.run(inputs)
    values, columns, indptr = matrix()
    expected = np.bincount(np.repeat(np.arange(ROWS), np.diff(indptr)), values * inputs["x"][columns], ROWS)
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)
    print(f"Matches NumPy, in {session.profile.cycles.total:,} cycles.")
