"""The module `graph` against SciPy, and PageRank against its linear system."""

from functools import partial

import numpy as np
import pytest
from desk import refuses, same
from scipy.sparse import csgraph

GRAPH = "graph.from_dense(m)"


def matrix(nodes, degree, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.uniform(1, 9, (nodes, nodes)) * (rng.random((nodes, nodes)) < degree / nodes)).astype(dtype)


def by_first_node(labels):
    _, firsts, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[inverse]


def pagerank(m, alpha, wishes):
    jumps, leaving = wishes / wishes.sum(), m.sum(1, keepdims=True, dtype=float)
    steps = np.where(leaving > 0, m / np.where(leaving > 0, leaving, 1), jumps)
    return np.linalg.solve(np.eye(len(m)) - alpha * steps.T, (1 - alpha) * jumps)


def check_paths(desk, m):
    last = len(m) - 1
    distances, before = csgraph.dijkstra(m, indices=0, return_predecessors=True)
    hops = csgraph.dijkstra(m, directed=False, indices=[0, last], unweighted=True, min_only=True)
    cases = {
        f"graph.shortest_path({GRAPH}, 0)": (distances, np.maximum(before, -1)),
        f"graph.breadth_first(graph.from_dense(m, false), [0, {last}]).distances": np.where(hops < np.inf, hops, -1),
        f"graph.floyd_warshall({GRAPH})": csgraph.floyd_warshall(m),
        f"graph.pagerank({GRAPH})": pagerank(m, 0.85, np.ones(len(m))),
        f"graph.pagerank({GRAPH}, 0.5, arange(len(m)) % 3 == 0)": pagerank(m, 0.5, np.arange(len(m)) % 3 == 0),
    }
    desk.compare("graph", cases, partial(same, within=2e-5 if m.dtype == np.float32 else 1e-11), m=m)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("nodes", "degree"), [(1, 0), (4, 0), (60, 2), (300, 6)])
def test_paths_and_pagerank(desk, dtype, nodes, degree):
    check_paths(desk, matrix(nodes, degree, dtype))


@pytest.mark.vulkan
def test_a_small_graph(desk):
    m = matrix(12, 3)
    same(desk.evaluate("graph", f"graph.shortest_path({GRAPH}, 0).distances", m=m), csgraph.dijkstra(m, indices=0))


@pytest.mark.parametrize(("nodes", "degree"), [(1, 0), (4, 0), (80, 1.3), (300, 2)])
def test_components_searches_and_trees(desk, nodes, degree):
    m = matrix(nodes, degree, seed=3)
    cases = {}
    for connection in ["weak", "strong"]:
        count, labels = csgraph.connected_components(m, connection=connection)
        cases[f'graph.connected_components({GRAPH}, "{connection}")'] = (count, by_first_node(labels))
    start = int(np.argmax((m > 0).sum(1)))
    order, before = csgraph.depth_first_order(m, start)
    cases[f"graph.depth_first({GRAPH}, {start})"] = (order, np.maximum(before, -1))
    tree = csgraph.minimum_spanning_tree(m).tocoo()
    lightest = np.argsort(tree.data)
    cases[f"graph.minimum_spanning_tree({GRAPH})"] = (tree.row[lightest], tree.col[lightest], tree.data[lightest])
    cases[f"graph.out_degree({GRAPH})"], cases[f"graph.in_degree({GRAPH})"] = (m > 0).sum(1), (m > 0).sum(0)
    desk.compare("graph", cases, same, m=m)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_pagerank_of_a_hub_does_not_drift(desk, dtype):
    spokes, alpha = 20_000, 0.85
    body = f"graph.pagerank(graph.from_edges(arange(1, {spokes + 1}), zeros([{spokes}], i32), {spokes + 1}, one))[:2]"
    expected = np.array([1 + alpha * spokes, 1]) / (1 + spokes + alpha * spokes)
    same(desk.evaluate("graph", body, one=dtype(1)), expected, within=5e-6 if dtype == np.float32 else 1e-12)


def test_negative_weights_and_the_order_of_an_acyclic_graph(desk):
    shuffled = np.random.default_rng(0).permutation(40)
    m = matrix(40, 9, np.float64)
    m = np.triu(np.where(m > 0, m - 4, 0), 1)[shuffled][:, shuffled]
    start = int(np.argmin(shuffled))
    body = f"let g = {GRAPH}\n(graph.topological_sort(g), graph.shortest_path(g, {start}).distances)"
    order, distances = desk.evaluate("graph", body, m=m)
    assert sorted(order) == list(range(40)) and not np.tril(m[order][:, order]).any()
    same([distances], csgraph.bellman_ford(m, indices=start), within=1e-14)


def test_parallel_edges_loops_zero_weights_and_no_nodes(desk):
    g = "graph.from_edges([0, 0, 1, 1, 2, 2], [1, 1, 1, 2, 1, 3], 5, [5, 2, 1, 0, 0, 4])"
    none = "graph.from_edges(zeros([0], i32), zeros([0], i32), {})"
    cases = {
        f"graph.shortest_path({g}, 0)": ([0, 2, 2, 6, np.inf], [-1, 0, 1, 2, -1]),
        f"graph.path_to(graph.shortest_path({g}, 0), 3)": [0, 1, 2, 3],
        f"graph.path_to(graph.breadth_first({g}, 2), 1)": [2, 1],
        f"graph.path_to(graph.breadth_first({g}, 2), 0)": np.zeros(0),
        f"graph.breadth_first({none.format(2)}, 1)": ([-1, 0], [-1, -1]),
        f"graph.connected_components({none.format(0)})": (0, np.zeros(0)),
        f"graph.pagerank({none.format(0)})": np.zeros(0),
    }
    desk.compare("graph", cases, same)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("from_edges([0], [2], 2)", "outside the 2 nodes"),
        ("from_edges([0], [1], 2, nan)", "NaN"),
        ("breadth_first(ring, 3)", "a start is outside"),
        ("shortest_path(ring, 0)", "cycle of negative weight"),
        ("floyd_warshall(ring)", "cycle of negative weight"),
        ("topological_sort(ring)", "has a cycle"),
        ("pagerank(ring)", "negative"),
        ("pagerank(graph.from_edges([0, 1], [1, 0], 2), 1.0, [1.0, 0.0])", "did not converge"),
    ],
)
def test_what_has_no_answer_fails(desk, call, cause):
    ring = "let ring = graph.from_edges([0, 1, 2], [1, 2, 0], 3, [1, 1, -3])"
    refuses(cause, lambda: desk.evaluate("graph", f"{ring}\ngraph.{call}"))
