"""Compare examples/workloads with NumPy, SciPy, DuckDB and plain minimax, and make each regulator fire."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import Any

import duckdb
import gguf
import numpy as np
import pytest
import tpch
from desk import EXAMPLES, Array, Desk, refuses, same
from scipy import signal, sparse, special
from scipy.io import wavfile

NAMES = "attention gnn physics database game dsp rag game_physics gnn_database dsp_llm".split()
ATTENTION, GNN, PHYSICS, DATABASE, GAME, DSP, RAG, GAME_PHYSICS, GNN_DATABASE, DSP_LLM = (
    EXAMPLES / f"workloads/{name}.lux" for name in NAMES
)


def counting_loader(folder: Path) -> dict[str, str]:
    """The environment in which flowg's calls of vkQueueSubmit are printed."""
    ctypes.CDLL("libvulkan.so.1")
    real = next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libvulkan.so" in line
    )
    source = Path(__file__).with_name("count_submits.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libvulkan.so.1", "-ldl"], check=True)
    return {"REAL_VULKAN": real, "LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


@pytest.mark.vulkan
def test_one_submit(desk: Desk) -> None:
    is_vulkan = desk.device.startswith("vulkan")
    environment = counting_loader(desk.folder) if is_vulkan else {}
    for name in NAMES:
        desk.run(EXAMPLES / f"workloads/{name}.lux", env=environment)
        assert desk.submits == 1, (name, desk.submits)
        assert desk.err.count("vkQueueSubmit: run") == is_vulkan, (name, desk.err)


@pytest.mark.parametrize("name", NAMES)
def test_no_workload_needs_doubles(host: Desk, name: str) -> None:
    assert ": f64[" not in host.flowg("compile", EXAMPLES / f"workloads/{name}.lux", "--emit", "text", "-o", "-")


def generated(model: dict[str, Array], prompt: list[int], count: int) -> list[int]:
    """Every token attends afresh to all before it, with no cache."""
    kind, tokens = gguf.GGMLQuantizationType.Q8_0, list(prompt)
    w = {name: gguf.dequantize(gguf.quantize(x.astype(np.float32), kind), kind) for name, x in model.items()}

    def norm(x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6))

    for length in range(len(prompt), len(prompt) + count):
        x = model["embedding"][tokens]
        for layer in range(len(w["qkv"])):
            q, k, v = (norm(x) @ w["qkv"][layer].T).reshape(length, 3, 4, -1).transpose(1, 2, 0, 3)
            half = q.shape[-1] // 2
            turn = np.exp(1j * np.outer(range(length), 1e4 ** -(np.arange(half) / half)))
            q, k = ((part[..., :half] + 1j * part[..., half:]) * turn for part in (q, k))
            scores = np.where(np.tri(length), (q @ k.conj().mT).real / (2 * half) ** 0.5, -np.inf)
            x = x + (special.softmax(scores, -1) @ v).transpose(1, 0, 2).reshape(length, -1) @ w["out"][layer].T
            hidden = norm(x) @ w["up"][layer].T
            x = x + (hidden * special.expit(hidden)) @ w["down"][layer].T
            x = (x * np.minimum(30000 / abs(x).max(-1, keepdims=True), 1)).astype(np.float16).astype(float)
        tokens.append(int((model["embedding"] @ norm(x[-1])).argmax()))
    return tokens


def test_attention(desk: Desk) -> None:
    rng, shapes = np.random.default_rng(1), {"qkv": (96, 32), "out": (32, 32), "up": (64, 32), "down": (32, 64)}
    model = {name: rng.normal(0, 0.4, (2, *shape)) for name, shape in shapes.items()} | {
        "embedding": rng.normal(size=(50, 32))
    }
    prompt = desk.save("prompt.npy", x=[7, 1, 30])
    expected = generated(model, [7, 1, 30], 10)
    assert len(set(expected)) > 5
    same(desk.run(ATTENTION, weights=desk.save("w.npz", **model), prompt=prompt, count=10), expected)
    model["down"] *= 1e4
    settings: dict[str, Any] = {"weights": desk.save("w.npz", **model), "prompt": prompt, "count": 10}
    same(desk.run(ATTENTION, **settings), generated(model, [7, 1, 30], 10))
    refuses("the activations have overflowed", lambda: desk.run(ATTENTION, "--unregulated", **settings))


def spread(h: Array) -> float:
    return float(h.var(0).sum() / (h * h).mean(0).sum())


def network(graph: dict[str, Array], layers: int, least_spread: float = 0.001) -> tuple[Array, int, Array]:
    h, depth = graph["features"].astype(float), 0
    links = sparse.coo_array((np.ones(len(graph["sources"])), (graph["targets"], graph["sources"])), (len(h), len(h)))
    links = links.tocsr() + sparse.eye_array(len(h))
    while depth < layers and (depth == 0 or spread(h) >= least_spread):
        h, depth = np.maximum(links @ h / links.sum(1)[:, None] @ graph["weights"], 0), depth + 1
    return np.concatenate([h.mean(0), h.max(0)]), depth, h


def test_gnn(desk: Desk) -> None:
    rng = np.random.default_rng(1)
    graph: dict[str, Array] = {"sources": rng.integers(300, size=2000), "targets": rng.integers(300, size=2000)}
    graph |= {"features": rng.normal(size=(300, 12)), "weights": rng.normal(0, 0.4, (12, 12))}
    file = desk.save("graph.npz", **graph)
    _, depth, nodes = found = desk.run(GNN, graph=file)
    same(found, *network(graph, 12))
    _, _, smoothed = found = desk.run(GNN, "--unregulated", graph=file)
    same(found, *network(graph, 12, 0))
    assert depth < 12
    assert spread(smoothed) < spread(nodes) / 20


def simulated(given: dict[str, Array], box: int, steps: int, dt: float = 0.004) -> tuple[Array, Array, float]:
    """Every pair of particles is looked at."""
    position, velocity = given["position"], given["velocity"]

    def forces() -> tuple[Array, float]:
        apart = position[:, None] - position
        distance = np.linalg.norm(apart, axis=-1) + 2 * np.eye(len(position))
        overlap = (1 - distance).clip(0)
        return 500 * ((overlap / distance)[..., None] * apart).sum(1), 125 * (overlap**2).sum()

    for _ in range(steps):
        velocity = velocity + dt / 2 * forces()[0]
        position = position + dt * velocity
        velocity = np.where((position < 0) | (position > box), -velocity, velocity)
        position = box - abs(box - abs(position))
        velocity = velocity + dt / 2 * forces()[0]
    return position, velocity, forces()[1] + (velocity**2).sum() / 2


def particles(side: int, seed: int = 1) -> dict[str, Array]:
    rng, grid = np.random.default_rng(seed), np.indices((side,) * 3).reshape(3, -1).T
    return {"position": (grid + rng.uniform(0.3, 0.7, grid.shape)) * 1.15, "velocity": rng.normal(0, 2, grid.shape)}


def test_physics(desk: Desk) -> None:
    given = particles(6)
    settings: dict[str, Any] = {"particles": desk.save("p.npz", **given), "box": 7}
    position, velocity, energy = simulated(given, 7, 50)
    found = desk.run(PHYSICS, **settings)
    same(found, position, velocity, [simulated(given, 7, 0)[2], energy], 0.2, within=1e-4, terms=2)
    assert abs(found[2][1] / found[2][0] - 1) < 0.01
    _, _, (first, last), time = desk.run(PHYSICS, "--control=dt=0.1", **settings)
    assert 0.1 < time < 2.5
    assert abs(last / first - 1) < 0.05
    _, _, (first, last), _ = desk.run(PHYSICS, "--control=dt=0.1", "--unregulated", **settings, steps=8)
    assert last > 10 * first
    crowded = desk.save("p.npz", position=given["position"] / 5, velocity=given["velocity"])
    refuses("a bounded array is full", lambda: desk.run(PHYSICS, particles=crowded))


def test_database(desk: Desk) -> None:
    database = duckdb.connect()
    tpch.fill(database, 40000)
    tpch.export(database, desk.folder)

    def agrees(found: list[Array]) -> None:
        same(found, *(column for query in (tpch.Q1, tpch.Q3, tpch.Q6) for column in tpch.columns(database, query)))

    agrees(desk.run(DATABASE, tables="."))
    refuses("a bounded array is full", lambda: desk.run(DATABASE, "--unregulated", tables="."))
    refuses("Q3 has found no rows", lambda: desk.run(DATABASE, tables=".", segment="NONE"))
    assert desk.run(DATABASE, "--unregulated", tables=".", segment="NONE")[10].size == 0
    database.sql("insert into lineitem from lineitem limit 100")
    database.sql("update lineitem set l_discount = 0.06 where l_orderkey < 200")
    database.sql("delete from lineitem where l_quantity = 7")
    agrees(desk.run(DATABASE, tables=".", change="true"))

    # So few rows that the joins compare each with each.
    tpch.fill(database, 1500)
    tpch.export(database, desk.folder)
    agrees(desk.run(DATABASE, tables="."))


def worth(column: int, row: int) -> int:
    return [1, 2, 3, 4, 3, 2, 1][column] * [1, 2, 3, 3, 2, 1][row]


def has_four(board: list[list[int]], column: int, row: int) -> bool:
    def run(across: int, up: int) -> int:
        x, y, count = column + across, row + up, 0
        while 0 <= x < 7 and 0 <= y < len(board[x]) and board[x][y] == board[column][row]:
            x, y, count = x + across, y + up, count + 1
        return count

    return any(run(across, up) + run(-across, -up) >= 3 for across, up in [(1, 0), (0, 1), (1, 1), (1, -1)])


def minimax(board: list[list[int]], depth: int, score: int, ply: int = 0) -> list[int]:
    """The value of each column for the first player. A full column is the worst choice, and a full board a draw."""
    side, values = 1 - 2 * (ply % 2), []
    for column, stones in enumerate(board):
        if len(stones) == 6:
            values.append(-side * 10000 if any(len(other) < 6 for other in board) else 0)
            continue
        stones.append(side)
        value = score + side * worth(column, len(stones) - 1)
        if has_four(board, column, len(stones) - 1):
            value = side * (1000 - ply)
        elif ply + 1 < depth:
            value = (min if side == 1 else max)(minimax(board, depth, value, ply + 1))
        values.append(value)
        stones.pop()
    return values


def boards(*counts: int) -> Array:
    """Random positions with so many stones, in which nobody has won."""
    rng, found = np.random.default_rng(counts), list[list[list[int]]]()
    while len(found) < len(counts):
        board: list[list[int]] = [[] for _ in range(7)]
        for left in range(counts[len(found)], 0, -1):
            column = rng.choice([at for at in range(7) if len(board[at]) < 6])
            board[column].append(1 - 2 * (left % 2))
            if has_four(board, column, len(board[column]) - 1):
                break
        else:
            found.append([stones + [0] * (6 - len(stones)) for stones in board])
    return np.array(found)


def values_of(board: Array, depth: int) -> list[int]:
    score = sum(int(board[at]) * worth(*at) for at in np.ndindex(7, 6))
    return minimax([[int(stone) for stone in column if stone] for column in board], depth, score)


def test_game(desk: Desk) -> None:
    given = boards(4, 16, 28, 38)
    settings: dict[str, Any] = {"boards": desk.save("b.npy", x=given), "moves": 1}
    deep, shallow = (np.array([[values_of(board, depth) for board in given]]) for depth in (6, 4))
    moves, _, _, after = found = desk.run(GAME, **settings)
    same(found[:3], deep.argmax(-1), deep, [6])
    same([(-after - given).sum(2)], np.eye(7, dtype=int)[moves[0]])
    same(desk.run(GAME, "--control=budget=5000", **settings)[:3], shallow.argmax(-1), shallow, [4])
    same(desk.run(GAME, "--control=budget=5000", "--unregulated", **settings)[1:3], deep, [6])


def equalized(sound: Array, rate: int) -> Array:
    transform = signal.ShortTimeFFT(signal.get_window("hann", 1024), 256, rate)
    response = (1 + 3 / (1 + (transform.f / 200) ** 2)) / (1 + (transform.f / 4000) ** 4)
    return np.asarray(transform.istft(transform.stft(sound.T) * response[:, None], k1=len(sound)).T)


def sound(desk: Desk, level: float) -> Array:
    samples = np.random.default_rng(1).uniform(-level, level, (5000, 3)).astype(np.float32)
    wavfile.write(desk.folder / "in.wav", 8000, samples)
    return samples


def test_dsp(desk: Desk) -> None:
    quiet = equalized(sound(desk, 0.2), 8000)
    same(desk.run(DSP, sound="in.wav", to="out.wav"), quiet, 0, 1)
    same([wavfile.read(desk.folder / "out.wav")[1]], quiet)
    loud = equalized(sound(desk, 0.9), 8000)
    gain = 0.99 / abs(loud).max()
    same(desk.run(DSP, sound="in.wav"), loud * gain, 0, gain)
    assert desk.run(DSP, "--unregulated", sound="in.wav")[1] > 100


def weights() -> dict[str, Array]:
    tensors = gguf.GGUFReader(EXAMPLES / "workloads/tiny.gguf").tensors
    return {
        tensor.name.removeprefix("blk.0.").removesuffix(".weight"): np.array(tensor.data, float) for tensor in tensors
    }


def continued(x: Array, count: int) -> list[int]:
    """The greedy tokens of tiny.gguf after these embeddings."""
    w, tokens = weights(), []

    def norm(x: Array) -> Array:
        return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5))

    for length in range(len(x), len(x) + count):
        q, k, v = ((norm(x) @ w[f"attn_{part}"].T).reshape(length, 2, 16).transpose(1, 0, 2) for part in "qkv")
        turn = np.exp(1j * np.outer(range(length), 1e4 ** -(np.arange(8) / 8)))
        q, k = ((part[..., ::2] + 1j * part[..., 1::2]) * turn for part in (q, k))
        last = x[-1] + w["attn_output"] @ (special.softmax((q[:, -1:] @ k.conj().mT).real / 4, -1) @ v).ravel()
        gate = w["ffn_gate"] @ norm(last)
        last = last + w["ffn_down"] @ (gate * special.expit(gate) * (w["ffn_up"] @ norm(last)))
        tokens.append(int((w["output"] @ norm(last)).argmax()))
        x = np.vstack([x, w["token_embd"][tokens[-1]]])
    return tokens


def test_rag(desk: Desk) -> None:
    rng, embeddings, answers = np.random.default_rng(1), weights()["token_embd"], []
    passages, question = rng.integers(256, size=(100000, 6)), rng.integers(256, size=3)
    for _ in range(2):
        vectors = rng.normal(size=(100000, 32))
        found = (vectors @ embeddings[question].mean(0) / np.linalg.norm(vectors, axis=1)).argmax()
        answers.append(continued(embeddings[[*passages[found], *question]], 6))
        library = desk.save("library.npz", vectors=vectors, passages=passages, question=question)
        same(desk.run(RAG, library=library, count=6), found, answers[-1])
    assert answers[0] != answers[1]


def test_game_physics(desk: Desk) -> None:
    given, results = particles(5), []
    given["position"] = given["position"] * [2.4, 1, 1] + [0, 4, 6]
    for board in boards(4, 16):
        file = desk.save("b.npy", x=[board])
        column = desk.run(GAME, boards=file, moves=1)[0][0, 0]
        ball = {"position": [2 * column + 1, 7, 13.9], "velocity": [0, 0, -20]}
        shot = desk.save("p.npz", **{name: np.vstack([given[name], ball[name]]) for name in ball})
        position, velocity, _, _ = desk.run(PHYSICS, particles=shot, box=14, steps=40)
        results.append(np.bincount((position[:, 0] / 2).astype(int), (velocity**2).sum(1) / 2, 7))
        same(
            desk.run(GAME_PHYSICS, boards=file, particles=desk.save("p.npz", **given)), column, results[-1], within=1e-4
        )
    assert not np.allclose(results[0], results[1])


def test_gnn_database(desk: Desk) -> None:
    database, results = duckdb.connect(), []
    for rows in (4000, 6000):
        tpch.fill(database, rows)
        tpch.export(database, desk.folder)
        query = "select l_orderkey % 1024, 1024 + (l_shipdate - date '1992-01-01') from lineitem where l_quantity >= 40"
        orders, days = np.array(tpch.columns(database, query), int)
        readout, edges, features, matrix = desk.run(GNN_DATABASE, tables=".")
        graph = {
            "sources": np.r_[orders, days],
            "targets": np.r_[days, orders],
            "features": features,
            "weights": matrix,
        }
        results.append(desk.run(GNN, graph=desk.save("graph.npz", **graph), layers=4)[0])
        same([readout, edges], results[-1], 2 * len(orders))
    assert not np.allclose(results[0], results[1])


def test_dsp_llm(desk: Desk) -> None:
    projection, answers = desk.evaluate("random", "random.uniform(1, [129, 32], -0.2, 0.2)")[0], []
    for hertz in (300, 2100):
        wavfile.write(desk.folder / "in.wav", 8000, np.sin(np.arange(5000, dtype="f4") * hertz / 1273) / 4)
        mono = desk.run(DSP, sound="in.wav")[0].mean(1)
        frames = np.lib.stride_tricks.sliding_window_view(mono, 256)[:: (len(mono) - 256) // 15][:16]
        embeddings = np.log1p(abs(np.fft.rfft(frames * signal.get_window("hann", 256)))) @ projection
        answers.append(continued(embeddings, 8))
        same(desk.run(DSP_LLM, sound="in.wav"), answers[-1], embeddings)
    assert answers[0] != answers[1]
