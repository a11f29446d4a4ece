"""Emits an ONNX model of more than 2 GiB, and runs it in ONNX Runtime. Needs 5 GiB of disk."""

import numpy as np
import onnx
import onnxruntime as ort
from harness import ALL
from onnx import TensorProto, helper

__test__ = ALL

TABLES, ROWS, WIDTH = 3, 200_000, 1024


def test_weights_past_2_gib_lie_beside_the_model(flowg):
    folder, rows, tables = flowg.scratch, np.array([ROWS - 1, 0, 77_777]), []
    weights = np.memmap(folder / "weights", np.float32, "w+", shape=(TABLES, ROWS, WIDTH))
    weights[:, rows] = np.random.default_rng(0).normal(size=(TABLES, len(rows), WIDTH))
    weights.flush()
    for index in range(TABLES):
        tables.append(TensorProto(name=f"table{index}", data_type=TensorProto.FLOAT, dims=[ROWS, WIDTH]))
        tables[-1].data_location = TensorProto.EXTERNAL
        tables[-1].external_data.add(key="location", value="weights")
        tables[-1].external_data.add(key="offset", value=str(index * weights[0].nbytes))
    nodes = [helper.make_node("Gather", [table.name, "rows"], [f"{table.name}.rows"]) for table in tables]
    inputs = [helper.make_tensor_value_info("rows", TensorProto.INT64, [len(rows)])]
    outputs = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes]
    graph = helper.make_graph(nodes, "tables", inputs, outputs, tables)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), folder / "in.onnx")

    flowg("compile", folder / "in.onnx", "--emit", "onnx", "-o", emitted := folder / "out.onnx")
    assert emitted.stat().st_size < 1 << 20 and (folder / "out.onnx.data").stat().st_size > 1 << 31
    onnx.checker.check_model(emitted)
    np.testing.assert_array_equal(ort.InferenceSession(emitted).run(None, {"rows": rows}), weights[:, rows])
    for large in ("weights", "out.onnx.data"):
        (folder / large).unlink()
