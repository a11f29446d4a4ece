"""Runs StableHLO from flowg under JAX, with the batch sharded over several devices and processes.

    flowg compile model.onnx --emit stablehlo --dim batch=8
    python shard.py model.stablehlo.mlir --input x.npy --output-dir out --cpu-devices 4

For several processes, start this on each machine with the same `--coordinator HOST:PORT` and `--processes N`, and with
its own `--process I`. The first axis of every input and output is the batch; the weights are copied to every device.
"""

import argparse
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file


def described(tensor: Any) -> jax.ShapeDtypeStruct:  # noqa: ANN401
    name = str(tensor.element_type)
    prefix = name.rstrip("0123456789")
    dtype = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}[prefix] + name.removeprefix(prefix)
    return jax.ShapeDtypeStruct(tensor.shape, np.dtype("bool" if name == "i1" else dtype))


def as_function(text: str) -> Callable[..., list[jax.Array]]:
    """`@main` as a function that `jax.jit` can trace: an exported function of its type, with this body in its place."""
    with mlir.make_ir_context():
        # An operation does not keep its module alive.
        module = ir.Module.parse(text)
        main = module.body.operations[0]
        inputs, results = ([described(tensor) for tensor in side] for side in (main.type.inputs, main.type.results))
    stand_in = jax.jit(lambda *_: [jax.numpy.zeros(x.shape, x.dtype) for x in results], keep_unused=True)
    body = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_current_version())
    exported = dataclasses.replace(jax.export.export(stand_in)(*inputs), mlir_module_serialized=body)
    return lambda *arguments: list(exported.call(*arguments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--input", type=Path, action="append", default=[], metavar="FILE.npy", help="in order")
    parser.add_argument("--output-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--cpu-devices", type=int, metavar="N", help="make N devices of this process's CPU")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1, metavar="N")
    parser.add_argument("--process", type=int, default=0, metavar="I")
    args = parser.parse_args()

    jax.config.update("jax_enable_x64", True)
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process, coordinator_bind_address=args.coordinator
        )
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    split, copied = NamedSharding(mesh, PartitionSpec("batch")), NamedSharding(mesh, PartitionSpec())

    def place(value: Any, sharding: NamedSharding) -> jax.Array:  # noqa: ANN401
        return jax.make_array_from_callback(value.shape, sharding, lambda part: value[part])

    # Mapped, so that each process reads only its own rows.
    inputs = [place(np.load(path, mmap_mode="r"), split) for path in args.input]
    beside = Path(f"{args.model}.safetensors")
    weights = [place(value, copied) for _, value in sorted(load_file(beside).items())] if beside.exists() else []
    outputs = jax.jit(as_function(args.model.read_text()), out_shardings=split)(*inputs, *weights)

    for index, output in enumerate(outputs):
        rows = [shard.data.shape[0] for shard in output.addressable_shards]
        print(f"process {args.process}: output {index} is on {mesh.size} devices, with {rows} rows on those here")
        whole = multihost_utils.process_allgather(output, tiled=True)
        if args.process == 0:
            args.output_dir.mkdir(parents=True, exist_ok=True)
            np.save(args.output_dir / f"output_{index}.npy", whole)


if __name__ == "__main__":
    main()
