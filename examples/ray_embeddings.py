#!/usr/bin/env python3
"""Embeds the column `text` of a Parquet data set with Ray Data, on a local cluster of two nodes.

examples/ray_embeddings.py SOURCE DESTINATION
"""

import os
import sys
from collections import Counter
from typing import Any

# Ray reads these when it is imported. The second keeps its servers on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import flowg
import pyarrow.parquet as pq
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

MODEL, NODES = "hf:sentence-transformers/all-MiniLM-L6-v2", 2


class Embedder:
    """One on each node."""

    def __init__(self, encoder: flowg.Encoder) -> None:
        self.encoder, self.node = encoder, ray.get_runtime_context().get_node_id()

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return batch | {"embedding": self.encoder.embed(batch["text"]), "node": [self.node] * len(batch["text"])}


def main(source: str, destination: str) -> None:
    # With statistics and the dashboard off, that process would still probe cloud metadata servers and report to Ray.
    Node.start_api_server = lambda *_, **__: None
    cluster = Cluster()
    try:
        for _ in range(NODES):
            cluster.add_node(
                num_cpus=1, resources={"embedder": 1}, node_ip_address="127.0.0.1", include_dashboard=False
            )
        ray.init(cluster.address)
        ray.data.DataContext.get_current().wait_for_min_actors_s = 300
        blocks = ray.data.read_parquet(source).repartition(target_num_rows_per_block=128).materialize()
        # The model travels as its name, and each node loads it for itself.
        embedded = blocks.map_batches(
            Embedder,
            fn_constructor_args=[flowg.load(MODEL, threads=1)],
            compute=ray.data.ActorPoolStrategy(size=NODES),
            resources={"embedder": 1},
            num_cpus=0,
        )
        embedded.write_parquet(destination)
    finally:
        ray.shutdown()
        cluster.shutdown()
    for node, rows in Counter(pq.read_table(destination, columns=["node"])["node"].to_pylist()).items():
        print(f"node {node[:8]} embedded {rows} rows")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(os.path.abspath, sys.argv[1:]))
