"""Runs examples/ray_embeddings.py. It downloads a model, so only `scripts/check-full ray` runs this."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import flowg
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/ray_embeddings.py"


@pytest.mark.skipif(os.environ.get("FLOWG_TEST_ALL") != "1", reason="slow")
def test_both_nodes_embed_and_each_row_gets_its_own_vector(tmp_path):
    animals = ["cat", "heron", "otter", "wasp"]
    texts = [f"The {animals[row % 4]} was seen {row} times" + ", and again" * (row % 3) for row in range(512)]
    pq.write_table(pa.table({"row": range(len(texts)), "text": texts}), tmp_path / "texts.parquet")
    command = [sys.executable, EXAMPLE, tmp_path / "texts.parquet", tmp_path / "embedded"]
    said = subprocess.check_output(command, text=True, timeout=600)

    table = pq.read_table(tmp_path / "embedded").sort_by("row").to_pydict()
    assert table["text"] == texts
    nodes = Counter(table["node"])
    assert len(nodes) == 2
    assert all(f"node {node[:8]} embedded {rows} rows" in said for node, rows in nodes.items())
    alone = flowg.load("hf:sentence-transformers/all-MiniLM-L6-v2").embed(texts[::31])
    np.testing.assert_allclose(np.array(table["embedding"][::31]), alone, atol=1e-4)
