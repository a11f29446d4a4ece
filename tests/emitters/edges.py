"""For each element type, a graph that puts every primitive to the values at which formats disagree."""

import numpy as np
from harness import Array, Feed, Ulps
from onnx import TensorProto, helper

NAMES = "bool i8 u8 i16 u16 i32 u32 i64 u64 f16 bf16 f32 f64".split()
CODES = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE".split()
TYPES = {n: helper.tensor_dtype_to_np_dtype(getattr(TensorProto, c)) for n, c in zip(NAMES, CODES, strict=True)}
SIDE = 12
# What rounds more than once. A quotient may be off by 2.5 units on a GPU, and all else must be exact.
APPROXIMATE = "exp log rsqrt sin cos tanh erf sigmoid pow matmul reduce scan scatter".split()


def bound(result: str) -> Ulps:
    operation = result.split("(")[0]
    return Ulps(64, floor=0.125) if operation in APPROXIMATE else Ulps(3 if operation in ("div", "sqrt") else 0)


def values(name: str) -> Array:
    if name == "bool":
        return np.resize([True, False, False], SIDE)
    if "f" in name:
        return np.array([0, 1, -1, 0.5, -2.5, 3.5, 0.01, 7, -300, np.inf, -np.inf, np.nan]).astype(TYPES[name])
    limits = np.iinfo(TYPES[name])
    listed = [0, 1, -1, 2, -3, 7, limits.bits, limits.bits + 1, 100, limits.min, limits.max, limits.max // 2 + 2]
    return np.array([value % 2**64 for value in listed], np.uint64).astype(TYPES[name])


def graph(name: str, types: list[str]) -> tuple[str, Feed, dict[str, Ulps]]:
    """The text of a module, its inputs and each output's bound. `types` are those that it may be cast to."""
    is_float, is_bool = "f" in name, name == "bool"
    functions = "neg abs exp log sqrt rsqrt sin cos tanh erf sigmoid floor ceil round".split()
    unary = functions if is_float else ["not"] if is_bool else ["not", "neg", "abs"]
    binary = "min max eq ne lt le gt ge".split() + ([] if is_bool else "add sub mul div rem pow".split())
    binary += [] if is_float else "and or xor".split() + ([] if is_bool else ["shl", "shr"])
    folds = ["min", "max"] + ([] if is_bool else ["sum", "product"])
    combiners = ["min", "max"] + ([] if is_bool else ["add", "mul"])
    results = [f"{op}(%a)" for op in unary] + [f"{op}(%a, %b)" for op in binary]
    results += [f"cast(%a) {to}" for to in types if to != name]
    results += [f"bitcast(%a) {to}" for to in types if to != "bool" != name and to[-2:] == name[-2:] and is_float]
    results += [f"{kind}(%m) {op} axis={axis}" for kind in ("reduce", "scan") for axis, op in enumerate(folds[:2])]
    results += [f"{kind}(%m) {op} axis=1" for kind in ("reduce", "scan") for op in folds[2:]]
    results += [f"reduce(%none) {op} axis=1" for op in folds]
    results += [f"scatter(%b, %updates, %i, %j) {op}" for op in combiners if "64" not in name or "f64" in types]
    results += ["select(%less, %a, %b)", "gather(%m, %i, %j)", "scatter(%m, %rows, %distinct) replace"]
    results += ["%up", "%up_order", "%down", "%down_order", "argmax(%m)", "concat(%none, %m, %none) axis=1"]
    results += [f"slice(%m) axis=1 start={SIDE - 2} len=4 step=-3", "pad(%m, %fill) axis=0 before=1 after=2"]
    results += [] if is_bool else ["matmul(%m, %m) transpose_b=true precision=exact", f"iota() {name}[2, 3] axis=1"]

    rng, line = np.random.default_rng(3), values(name)
    matrix = rng.choice(line[:8] if is_float else line, (SIDE, SIDE))
    matrix[0], matrix[1:4, 5] = rng.permutation(line), line[-3:]
    inputs = {
        "a": np.repeat(line[:, None], SIDE, 1),
        "b": np.repeat(line[None], SIDE, 0),
        "m": matrix,
        "updates": rng.choice(line[:6] if is_float else line, 8),
        "i": np.array([0, 3, 3, -1, SIDE, 2, 2**31 - 1, 3], np.int32),
        "j": np.array([1, 4, 4, 2, 0, 2**32 + 1, -(2**63), 4], np.int64),
        "distinct": np.array([5, 2**32 - 1, 0], np.uint32),
    }
    spelled = {dtype: key for key, dtype in TYPES.items()}
    lines = [f'%{key} = input "{key}" : {spelled[x.dtype]}{list(x.shape)}' for key, x in inputs.items()]
    lines += ["%less = lt(%a, %b)", f"%fill = literal() {name} {1.0 if is_float else 1}"]
    lines += ["%none = slice(%m) axis=1 start=0 len=0 step=1", "%rows = slice(%b) axis=0 start=0 len=3 step=1"]
    lines += ["%up, %up_order = sort(%m) axis=1 descending=false"]
    lines += ["%down, %down_order = sort(%m) axis=0 descending=true"]
    lines += [f"%r{index} = {result}" for index, result in enumerate(results) if result[0] != "%"]
    lines += [f'output "{text}" {text if text[0] == "%" else f"%r{index}"}' for index, text in enumerate(results)]
    return (
        'flowg 1\nfunction "main" {\n  ' + "\n  ".join(lines) + "\n}\n",
        inputs,
        {text: bound(text) for text in results},
    )
