//! Expert products, the short sorts that route to them, and the selective scan.

use flowg_frontends::gguf::codecs;
use flowg_ir::{Constant, DType, Op, Precision, Result, Type, Value};

use crate::case::{Case, EXACT, REDUCED, check};

fn stack(c: &mut Case<'_>, encoding: &str, shape @ [experts, rows, columns]: [usize; 3]) -> Result<Value> {
    let Some(codec) = codecs().find(|codec| codec.name() == encoding) else {
        return c.dense(encoding.parse()?, &shape);
    };
    c.encoded(&codec, [experts * rows, columns])?;
    let data = c.b.module().constants().last().unwrap().data().clone();
    c.b.constant(Constant::encoded("experts", &shape, codec, data)?)
}

/// Gated experts, some chosen by many rows, some by none, and some out of range.
fn gated(tokens: usize, [experts, width, hidden]: [usize; 3], encodings: [&str; 3]) -> u64 {
    let (precision, tolerance) =
        if encodings[0] == "f32" { (Precision::Exact, EXACT) } else { (Precision::Reduced, REDUCED) };
    check(&format!("experts {tokens} {hidden} {encodings:?}"), tolerance, |c| {
        let (x, mut rng) = (c.floats(&[tokens, 1, width]), c.rng.fork());
        let x = c.b.broadcast(x, [tokens, 2, width])?;
        let choices = std::iter::repeat_with(|| (rng.f64().powi(2) * (experts + 2) as f64).floor() - 1.0);
        let chosen = c.given(DType::I32, &[tokens, 2], choices.filter(|&expert| expert != 1.0));
        let product = |c: &mut Case<'_>, x, encoding, [rows, columns]: [usize; 2]| {
            let weights = stack(c, encoding, [experts, rows, columns])?;
            c.b.expert_matmul(x, weights, chosen, precision)
        };
        let (gate, up) = (product(c, x, encodings[0], [hidden, width])?, product(c, x, encodings[1], [hidden, width])?);
        let gate = c.b.silu(gate)?;
        let active = c.b.mul(gate, up)?;
        let own = c.floats(&[tokens, 2, hidden]);
        Ok(vec![active, product(c, own, encodings[2], [width, hidden])?])
    })
}

#[test]
fn gated_experts_are_two_dispatches() {
    for tokens in [1, 70] {
        assert_eq!(gated(tokens, [5, 256, 96], ["Q4_K", "IQ4_XS", "Q8_0"]), 2);
        assert_eq!(gated(tokens, [3, 48, 16], ["f32"; 3]), 2);
    }
    gated(3, [4, 20, 7], ["f16"; 3]);
}

#[test]
#[ignore = "sized for a GPU"]
fn experts_of_real_models() {
    gated(16, [128, 2048, 768], ["Q4_K", "Q4_K", "Q6_K"]);
    gated(2500, [12, 256, 64], ["Q4_K", "MXFP4", "f16"]);
}

#[test]
fn short_sorts_are_stable() {
    for (len, descending) in [(2, true), (6, false), (128, true), (700, true)] {
        check(&format!("short sort {len}"), 0.0, |c| {
            let mut rng = c.rng.fork();
            let few = std::iter::repeat_with(|| {
                [-1.0, -0.0, 0.0, 2.5, f64::NAN, f64::NEG_INFINITY, rng.f64()][rng.usize(..7)]
            });
            let x = c.given(DType::F32, &[3, len], few);
            Ok(vec![c.b.sort(x, 1, descending)?.1])
        });
    }
}

fn scan_operands(c: &mut Case<'_>, tokens: usize, [heads, width, groups, depth]: [usize; 4]) -> [Value; 5] {
    let mut rng = c.rng.fork();
    let decay = c.given(DType::F32, &[tokens, heads], std::iter::repeat_with(|| (1.1 * rng.f64() - 0.1).max(0.0)));
    let sequences = c.given(DType::I32, &[tokens], [1, 1, 1, 0, -1, 0, 3, 1, 2].map(f64::from).into_iter().cycle());
    [
        c.floats(&[tokens, heads, width]),
        decay,
        c.floats(&[tokens, groups, depth]),
        c.floats(&[tokens, groups, depth]),
        sequences,
    ]
}

#[test]
fn a_selective_scan_of_a_state_slot_is_one_dispatch() {
    for (tokens, sizes @ [heads, width, _, depth]) in [(1, [4, 64, 1, 128]), (23, [6, 5, 2, 16]), (9, [3, 2, 3, 21])] {
        let dispatches = check(&format!("selective scan {tokens}"), EXACT, |c| {
            let slot = c.b.module_mut().add_state("state", Type::new(DType::F32, [3, heads, width, depth]));
            let operands = scan_operands(c, tokens, sizes);
            Ok(vec![c.b.selective_scan(slot, operands)?])
        });
        assert_eq!(dispatches, 1);
    }
}

#[test]
fn any_other_selective_scan_is_decomposed() {
    check("pure selective scan", EXACT, |c| {
        let operands = [&[c.floats(&[3, 4, 3, 5])], &scan_operands(c, 11, [4, 3, 2, 5])[..]].concat();
        c.b.push(Op::SelectiveScan, &operands)
    });
}

#[test]
fn a_delta_rule_of_a_state_slot_is_one_dispatch_and_any_other_a_loop() {
    for (tokens, sizes @ [heads, width, _, depth]) in [(1, [4, 64, 1, 128]), (23, [6, 5, 2, 16]), (9, [3, 2, 3, 21])] {
        for in_place in [true, false] {
            let dispatches = check(&format!("delta rule {tokens} {in_place}"), EXACT, |c| {
                let rate = c.given(DType::F32, &[tokens, heads], (1..).map(|i| f64::from(i % 7) / (7 * depth) as f64));
                let [x, decay, b, q, sequences] = scan_operands(c, tokens, sizes);
                if !in_place {
                    let state = c.floats(&[3, heads, width, depth]);
                    return c.b.push(Op::DeltaRule, &[state, x, decay, b, q, sequences, rate]);
                }
                let slot = c.b.module_mut().add_state("state", Type::new(DType::F32, [3, heads, width, depth]));
                Ok(vec![c.b.delta_rule(slot, [x, decay, b, q, sequences, rate])?])
            });
            assert_eq!(dispatches == 1, in_place);
        }
    }
}
