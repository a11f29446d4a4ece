//! What each primitive computes and what the verifier refuses, as lines of the text form.

use flowg_ir::{Bindings, Interpreter, Module, Result, Tensor};

/// A module whose `main` has the constants as `%a`, `%b`, ... and returns `%y`.
fn module(constants: &[&str], body: &str) -> Result<Module> {
    let numbered = || constants.iter().zip('a'..).enumerate();
    let declared: String = numbered().map(|(i, (constant, _))| format!("constant @{i} \"\" : {constant}\n")).collect();
    let loaded: String = numbered().map(|(i, (_, name))| format!("%{name} = constant() @{i}\n")).collect();
    let head = "flowg 1\nsymbol N min=1 max=4\nstate @0 \"s\" : i32[2]";
    Module::from_text(&format!("{head}\n{declared}function \"main\" {{\n{loaded}{body}\noutput \"y\" %y }}"))
}

#[track_caller]
fn check(constants: &[&str], body: &str, want: &str) {
    let body = if body.starts_with('%') { body.into() } else { format!("%y = {body}") };
    let got = Interpreter::new(&module(constants, &body).unwrap(), &Bindings::new()).unwrap().run("main", &[]).unwrap();
    let want = module(&[want], "%y = constant() @0");
    let want = want.unwrap().constants()[0].to_tensor();
    let show = |tensor: &Tensor| format!("{} {:?}", tensor.ty(), tensor.to_f64());
    assert_eq!(show(&got[0]), show(&want), "{body}");
    assert!(want.dtype().is_float() || got[0] == want, "{body}");
}

#[track_caller]
fn refused(constants: &[&str], body: &str, cause: &str) {
    let error = module(constants, body).unwrap_err().to_string();
    assert!(error.starts_with("line ") && error.contains(cause), "{error}");
}

#[test]
fn integers_wrap_and_never_trap() {
    let pair = ["i8[4] = [-128, 7, -7, 100]", "i8[4] = [-1, 0, 2, 9]"];
    check(&pair, "add(%a, %b)", "i8[4] = [127, 7, -5, 109]");
    check(&pair, "mul(%a, %b)", "i8[4] = [-128, 0, -14, -124]");
    check(&pair, "div(%a, %b)", "i8[4] = [-128, 0, -3, 11]");
    check(&pair, "rem(%a, %b)", "i8[4] = [0, 0, -1, 1]");
    check(&pair, "pow(%a, %b)", "i8[4] = [0, 1, 49, 0]");
    check(&pair, "shl(%a, %b)", "i8[4] = [0, 7, -28, -56]");
    check(&pair, "shr(%a, %b)", "i8[4] = [-1, 7, -2, 50]");
    check(&pair, "abs(%a)", "i8[4] = [-128, 7, 7, 100]");
    check(&pair, "not(%b)", "i8[4] = [0, -1, -3, -10]");
    check(&["bool[2] = [0, 1]"], "not(%a)", "bool[2] = [1, 0]");
    let wide = ["u64[1] = [18446744073709551615]", "u64[1] = [2]"];
    check(&wide, "mul(%a, %a)", "u64[1] = [1]");
    check(&wide, "div(%a, %b)", "u64[1] = [9223372036854775807]");
    check(&wide, "gt(%a, %b)", "bool[1] = [1]");
}

#[test]
fn floats_round_and_propagate_nan() {
    let pair = ["f32[4] = [0.5, 1.5, -2.5, nan]", "f32[4] = [nan, 1, 2, 0]"];
    check(&pair, "round(%a)", "f32[4] = [0, 2, -2, nan]");
    check(&pair, "max(%a, %b)", "f32[4] = [nan, 1.5, 2, nan]");
    check(&pair, "rem(%a, %b)", "f32[4] = [nan, 0.5, -0.5, nan]");
    check(&pair, "ne(%a, %a)", "bool[4] = [0, 0, 0, 1]");
    check(&pair, "%c = le(%a, %b) %y = select(%c, %a, %b)", "f32[4] = [nan, 1, -2.5, 0]");
    check(&["f32[2] = [1, -inf]"], "erf(%a)", "f32[2] = [0.84270079, -1]");
    check(&["f32[3] = [0, -1000, 1000]"], "sigmoid(%a)", "f32[3] = [0.5, 0, 1]");
}

#[test]
fn casts_saturate_and_round_once() {
    let floats = ["f32[4] = [-1.9, 300.7, nan, 0]"];
    check(&floats, "cast(%a) i8", "i8[4] = [-1, 127, 0, 0]");
    check(&floats, "cast(%a) u8", "u8[4] = [0, 255, 0, 0]");
    check(&floats, "cast(%a) bool", "bool[4] = [1, 1, 1, 0]");
    check(&["i32[2] = [-1, 258]"], "cast(%a) u8", "u8[2] = [255, 2]");
    check(&["f64[3] = [2049, 2049.00000001, 65520]"], "cast(%a) f16", "f16[3] = [2048, 2050, inf]");
    check(&["f32[1] = [1]"], "bitcast(%a) u32", "u32[1] = [1065353216]");
}

#[test]
fn elements_move() {
    let x = ["i32[2, 3] = [1, 2, 3, 4, 5, 6]", "i32[2, 1] = [7, 8]", "i32[] = [9]", "i32[2, 0] = []"];
    check(&x, "transpose(%a) [1, 0]", "i32[3, 2] = [1, 4, 2, 5, 3, 6]");
    check(&x, "broadcast(%b) [2, 2, 2]", "i32[2, 2, 2] = [7, 7, 8, 8, 7, 7, 8, 8]");
    check(&x, "slice(%a) axis=1 start=2 len=2 step=-2", "i32[2, 2] = [3, 1, 6, 4]");
    check(&x, "concat(%b, %d, %a) axis=1", "i32[2, 4] = [7, 1, 2, 3, 8, 4, 5, 6]");
    check(&x, "pad(%b, %c) axis=1 before=1 after=2", "i32[2, 4] = [9, 7, 9, 9, 9, 8, 9, 9]");
    check(&[], "iota() f32[2, 3] axis=0", "f32[2, 3] = [0, 0, 0, 1, 1, 1]");
}

#[test]
fn gather_clamps_and_scatter_drops() {
    let x = ["i32[2, 2] = [1, 2, 3, 4]", "i64[4] = [1, -1, 1, 5]", "u8[4] = [0, 1, 0, 1]", "i32[4] = [10, 20, 30, 40]"];
    check(&x, "gather(%a, %b)", "i32[4, 2] = [3, 4, 1, 2, 3, 4, 3, 4]");
    check(&x, "gather(%a, %b, %c)", "i32[4] = [3, 2, 3, 4]");
    check(&x, "scatter(%a, %d, %b, %c) add", "i32[2, 2] = [1, 2, 43, 4]");
    check(&x, "scatter(%a, %d, %b, %c) mul", "i32[2, 2] = [1, 2, 900, 4]");
    check(&x, "%z = scatter(%a, %d, %b, %c) max %y = sub(%z, %a)", "i32[2, 2] = [0, 0, 27, 0]");
}

#[test]
fn axes_fold_and_sort() {
    let x = ["i32[2, 3] = [3, 1, 3, 2, 5, 4]", "f32[4] = [1, nan, -1, 1]", "f32[0] = []"];
    check(&x, "reduce(%a) product axis=0", "i32[3] = [6, 5, 12]");
    check(&x, "reduce(%a) min axis=1", "i32[2] = [1, 2]");
    check(&x, "scan(%a) sum axis=1", "i32[2, 3] = [3, 4, 7, 2, 7, 11]");
    check(&x, "scan(%b) max axis=0", "f32[4] = [1, nan, nan, nan]");
    check(&x, "reduce(%c) max axis=0", "f32[] = [-inf]");
    check(&x, "%y, %i = sort(%a) axis=0 descending=false", "i32[2, 3] = [2, 1, 3, 3, 5, 4]");
    check(&x, "%v, %y = sort(%b) axis=0 descending=true", "i32[4] = [1, 0, 3, 2]");
    check(&x, "argmax(%a)", "i32[2] = [0, 1]");
    check(&["f32[2, 3] = [inf, nan, nan, -inf, -inf, -inf]"], "argmax(%a)", "i32[2] = [1, 0]");
}

#[test]
fn matrices_multiply() {
    let x = ["f32[2, 1, 2] = [1, 2, 3, 4]", "f16[2, 2] = [5, 6, 7, 8]", "i8[2, 2] = [1, 2, 3, 12]", "f32[2, 0] = []"];
    check(&x, "matmul(%a, %b) transpose_b=false precision=exact", "f32[2, 1, 2] = [19, 22, 43, 50]");
    check(&x, "matmul(%a, %b) transpose_b=true precision=exact", "f32[2, 1, 2] = [17, 23, 39, 53]");
    check(&x, "matmul(%a, %a) transpose_b=true precision=exact", "f32[2, 1, 1] = [5, 25]");
    check(&x, "matmul(%c, %c) transpose_b=false precision=exact", "i8[2, 2] = [7, 26, 39, -106]");
    check(&x, "matmul(%d, %d) transpose_b=true precision=exact", "f32[2, 2] = [0, 0, 0, 0]");
}

#[test]
fn a_copy_of_state_keeps_its_value() {
    let body = "%s = state() @0 %t = assign(mut %s, %a) %copy = reshape(%t) [2]
                %u = scatter(mut %t, %a, %b) add %y = concat(%copy, %u) axis=0";
    check(&["i32[2] = [1, 2]", "i32[2] = [1, 1]"], body, "i32[4] = [1, 2, 1, 5]");
}

#[test]
fn wires_are_checked() {
    let x = ["i32[2] = [1, 2]"];
    refused(&x, "%t = neg(%a) %u = neg(move %t) %y = add(%t, %u)", "operand 0 is used after it was moved");
    refused(&x, "%y = neg(%a) %u = neg(move %y)", "output \"y\": it is used after it was moved");
    refused(&x, "%t = neg(%a) %y = add(move %t, %t)", "taken and also used");
    refused(&x, "%y = neg(move %a)", "cannot move");
    refused(&x, "%s = state() @0 %t = assign(mut %s, %a) %y = add(%t, %s)", "operand 1 is a stale version");
    refused(&x, "%s = state() @0 %y = state() @0", "named twice");
    refused(&x, "%s = state() @0 %y = assign(%s, %a)", "must mutably borrow");
    refused(&x, "%s = state() @0 %y = neg(mut %s)", "only the target");
    refused(&x, "%t = neg(%a) %y = assign(mut %t, %a)", "only a state version");
}

#[test]
fn types_are_checked() {
    let x = ["i32[2] = [1, 2]", "f32[1, 2] = [1, 2]"];
    refused(&x, "%y = add(%a, %b) from \"sum\"", "node \"sum\" (add): operands i32[2] and f32[1, 2] differ");
    refused(&x, "%y = exp(%a)", "not defined for i32");
    refused(&x, "%y = reshape(%a) [N]", "differ in their number of elements");
    refused(&x, "%y = broadcast(%b) [M, 2]", "symbol M is not declared");
    refused(&x, "%y = slice(%a) axis=0 start=1 len=2 step=1", "outside axis 0");
    refused(&x, "%y = transpose(%b) [0, 0]", "not a permutation");
    refused(&x, "%y = gather(%a, %b)", "indices must be integers");
    refused(&x, "%y = matmul(%b, %b) transpose_b=false precision=exact", "inner length");
    refused(&x, "%y = literal() u8 256", "not a value of u8");
    refused(&x, "%y = neg(%a) : i32[3]", "neg gives [i32[2]], not [i32[3]]");
    refused(&x, "%y = neg(%z)", "%z is not defined");
}

#[test]
fn what_depends_on_symbols_is_checked_at_run_time() {
    let run = |body: &str, input: Tensor| {
        let module = module(&[], &format!("%x = input \"x\" : i32[N] {body}")).unwrap();
        Interpreter::new(&module, &Bindings::new()).unwrap().run("main", &[input]).unwrap_err().to_string()
    };
    let ints = |len| Tensor::from_i32([len], &vec![0; len]).unwrap();
    assert_eq!(run("%y = neg(%x)", ints(5)), "function \"main\": symbol N: 5 is above its maximum of 4");
    assert!(run("%y = neg(%x)", Tensor::from_f32([1], &[0.0]).unwrap()).ends_with("is f32[1], expected i32[1]"));
    assert!(run("%y = slice(%x) axis=0 start=1 len=2 step=1", ints(2)).contains("outside an axis of length 2"));
    assert!(run("%y = broadcast(%x) [100000000000000000, N]", ints(2)).contains("more than the host has"));
}
