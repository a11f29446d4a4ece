"""The module `geometry` against SciPy and closed forms."""

from functools import partial

import numpy as np
import pytest
from desk import refuses, same
from scipy.spatial import ConvexHull, Delaunay, distance
from scipy.spatial.transform import Rotation

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])
ELL = np.array([[0, 0], [4, 0], [4, 1], [1, 1], [1, 3], [0, 3]])


def near(dtype, epsilons=8):
    return partial(same, within=epsilons * float(np.finfo(dtype).eps))


def normal(dtype, *shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


@both_types
def test_distances(desk, dtype):
    a, b = normal(dtype, 6, 4).round(1), normal(dtype, 5, 4).round(1)
    b[0], b[1] = a[0], 0
    metrics = ["euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "hamming"]
    cases = {f'geometry.cdist(a, b, "{metric}")': distance.cdist(a, b, metric) for metric in metrics}
    for p in (3, np.inf):
        cases[f'geometry.cdist(a, b, "minkowski", {p})'] = distance.cdist(a, b, "minkowski", p=p)
    cases["geometry.pdist(a)"] = distance.pdist(a)
    cases["geometry.cdist(a[:0], b)"] = np.zeros((0, 5))
    cases["geometry.distance(a[0] * nan, b)"] = np.full(5, np.nan)
    cases["geometry.cross(a[:5, :3], b[:, 1:])"] = np.cross(a[:5, :3].astype(float), b[:, 1:])
    cases["geometry.segment_distance([[-3.0, 4], [1, 2], [9, 0]], [0, 0], [[2, 0], [2, 0], [0, 0]])"] = [5, 2, 9]
    desk.compare("geometry", cases, near(dtype), a=a, b=b)


@both_types
def test_great_circles(desk, dtype):
    places = np.random.default_rng(0).uniform(-1, 1, (50, 4)) * [90, 180, 90, 180]
    places[:4] = [[10, 20, 10, 20], [10, 20, -10, -160], [90, 0, -90, 5], [45, 179.75, 45, -179.75]]
    lat1, lon1, lat2, lon2 = np.radians(places.astype(dtype).astype(np.longdouble)).T
    a, b = (
        np.stack([np.cos(u) * np.cos(v), np.cos(u) * np.sin(v), np.sin(u)], 1) for u, v in [(lat1, lon1), (lat2, lon2)]
    )
    angles = np.arctan2(np.sqrt((np.cross(a, b) ** 2).sum(1)), (a * b).sum(1))
    cases = {
        "geometry.haversine(p[0], p[1], p[2], p[3], 1)": angles,
        "geometry.haversine([91, nan], 0, 0, 0)": [np.nan] * 2,
    }
    desk.compare("geometry", cases, near(dtype), p=places.T.astype(dtype))


@both_types
@pytest.mark.vulkan
def test_polygons(desk, dtype):
    grid = np.stack(np.meshgrid(np.arange(-1, 5, 0.5), np.arange(-1, 4, 0.5)), -1)
    x, y = np.moveaxis(grid, -1, 0)
    cases = {
        "geometry.polygon_area(p + 1e6)": 6,
        "geometry.polygon_area(stack([p, flip(p)]), true)": [6, -6],
        "geometry.polygon_area(p[:0])": 0,
        "geometry.polygon_perimeter(p)": 14,
        "geometry.polygon_centroid(p)": [1.5, 1],
        "geometry.polygon_centroid(p[:2])": [np.nan] * 2,
        "geometry.point_in_polygon(grid, p)": (x >= 0) & (y >= 0) & ((x <= 4) & (y <= 1) | (x <= 1) & (y <= 3)),
        "geometry.point_in_polygon([[nan, 0.5], [-inf, 0.5]], p)": [False, False],
        "geometry.point_in_polygon([0, 0], p[:0])": False,
    }
    desk.compare("geometry", cases, near(dtype), p=ELL.astype(dtype), grid=grid.astype(dtype))


@both_types
@pytest.mark.parametrize("kind", ["cloud", "circle", "lattice"])
def test_convex_hull(desk, dtype, kind):
    p, angles = normal(dtype, 500, 2), np.random.default_rng(0).permutation(200) * np.pi / 100
    p = {"cloud": p, "circle": np.stack([np.cos(angles), np.sin(angles)], 1), "lattice": p.round()}[kind].astype(dtype)
    hull, at = ConvexHull(p), 2 * normal(dtype, 300, 2)
    corners = p[hull.vertices]
    cases = {
        "p[geometry.convex_hull(p)]": np.roll(corners, -np.lexsort(corners.T[::-1])[0], 0),
        "geometry.polygon_area(p[geometry.convex_hull(p)])": hull.volume,
        "geometry.point_in_polygon(at, p[geometry.convex_hull(p)])": Delaunay(corners).find_simplex(at) >= 0,
    }
    desk.compare("geometry", cases, near(dtype), p=p, at=at)


def test_hulls_without_an_area(desk):
    cases = {
        "geometry.convex_hull([[1, 1], [3, 3], [0, 0], [2, 2]])": [2, 1],
        "geometry.convex_hull([[0.0, 2], [0, 5], [0, 1]])": [2, 1],
        "geometry.convex_hull([[1.0, 1], [1, 1]])": [0],
        "geometry.convex_hull(zeros([0, 2]))": np.zeros(0),
    }
    desk.compare("geometry", cases, same)


@both_types
def test_rotations(desk, dtype):
    v, q = normal(dtype, 20, 3), normal(dtype, 20, 4)
    v[:3] = [[0, 0, 0], [1e-12, 0, 0], [0, 3.14, 0]]
    turned = Rotation.from_rotvec(v.astype(float))
    cases = {
        "geometry.from_rotvec(v)": turned.as_matrix(),
        "geometry.from_quat(q)": Rotation.from_quat(q.astype(float)).as_matrix(),
        "geometry.as_quat(m)": turned.as_quat(canonical=True),
        "geometry.as_rotvec(m)": turned.as_rotvec(),
        "geometry.rotate(q[:, :3], m)": turned.apply(q[:, :3]),
        "geometry.rotation_2d(v[5, 0])": Rotation.from_euler("z", float(v[5, 0])).as_matrix()[:2, :2],
    }
    for order in ["xyz", "ZYX", "zxz"]:
        cases[f'geometry.from_euler("{order}", v)'] = Rotation.from_euler(order, v.astype(float)).as_matrix()
    desk.compare("geometry", cases, near(dtype), v=v, q=q, m=turned.as_matrix().astype(dtype))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ('distance([1], [2], "taxi")', "not taxi"),
        ("convex_hull([[0, nan]])", "infinite or NaN"),
        ("from_quat([0, 0, 0, 0])", "no rotation"),
        ("as_quat(-eye(3))", "no rotation"),
        ('from_euler("xYz", [0, 0, 0])', "not xYz"),
    ],
)
def test_bad_arguments_fail(desk, call, cause):
    refuses(cause, lambda: desk.evaluate("geometry", f"geometry.{call}"))
