//! Attention over a cache, alone and behind the products that fill the cache.

use flowg_ir::{AttentionOperands, CachedAttention, Combiner, DType, Op, Precision, Type};

use crate::case::{EXACT, REDUCED, check};

/// Rounding the queries and the softmax's weights to f16.
const HALVES: f64 = 2e-3;

/// `tokens` tokens that end at the last of `slots`; every fifth belongs to the other sequence if there are two.
fn attend(tokens: usize, [sequences, slots]: [usize; 2], [heads, kv_heads, width]: [usize; 3], precision: Precision) {
    let tolerance = if precision == Precision::Exact { EXACT } else { HALVES };
    check(&format!("attention {tokens} {sequences} {slots} {heads} {width} {precision}"), tolerance, |c| {
        let q = c.floats(&[tokens, heads, width]);
        let [keys, values] = [(); 2].map(|()| c.random(DType::F16, &[sequences, slots, kv_heads, width]));
        let sequence = c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(i % 5 == 1)));
        let position = c.given(DType::I32, &[tokens], (slots - tokens..).map(|i| i as f64));
        Ok(vec![c.b.cached_attention([q, keys, values, sequence, position], (width as f32).powf(-0.5), precision)?])
    });
}

#[test]
fn one_token_at_any_depth() {
    for slots in [1, 31, 257, 3000] {
        attend(1, [1, slots], [4, 2, 64], Precision::Exact);
    }
    for width in [2, 7, 20, 80, 128, 256] {
        attend(3, [2, 700], [3, 1, width], Precision::Exact);
    }
}

#[test]
fn an_infinite_key_or_value_spoils_no_more_than_it_must() {
    for (slots, width) in [(3, 7), (3, 24), (700, 24)] {
        check(&format!("infinite attention {slots} {width}"), EXACT, |c| {
            let q = c.given(DType::F32, &[1, 1, width], std::iter::repeat(1.0));
            let ones_but = |at, odd| (0..).map(move |i| if i == at { odd } else { 1.0 });
            let keys = c.given(DType::F32, &[1, slots, 1, width], ones_but(width - 1, f64::NEG_INFINITY));
            let values = c.given(DType::F32, &[1, slots, 1, width], ones_but(slots * width - 1, f64::INFINITY));
            let [sequence, position] = [0, slots - 1].map(|i| c.given(DType::I32, &[1], [i as f64]));
            Ok(vec![c.b.cached_attention([q, keys, values, sequence, position], 1.0, Precision::Exact)?])
        });
    }
}

#[test]
fn a_token_is_spoiled_only_by_the_values_that_it_sees() {
    check("values out of sight", HALVES, |c| {
        let (q, keys) = (c.floats(&[40, 2, 32]), c.random(DType::F16, &[2, 60, 1, 32]));
        let odd = |i: i32| match (i / 32, i % 32) {
            (2, 9) => f64::NEG_INFINITY,
            (50, 3) => f64::NAN,
            (101, 30) => f64::INFINITY,
            _ => f64::from(i % 7),
        };
        let values = c.given(DType::F16, &[2, 60, 1, 32], (0..).map(odd));
        let sequence = c.given(DType::I32, &[40], (0..).map(|i| f64::from(i % 3 == 1)));
        let position = c.given(DType::I32, &[40], (20..).map(f64::from));
        let op = Op::CachedAttention(CachedAttention::default().scale(0.1).precision(Precision::Reduced).window(25u32));
        c.b.push(op, &[q, keys, values, sequence, position])
    });
}

#[test]
fn windows_and_caps() {
    for (tokens, window, cap) in [(1, 300u32, 2.0), (16, 1, 0.0), (70, 45, 2.0)] {
        check(&format!("attention {tokens} in a window of {window}"), HALVES, |c| {
            let q = c.floats(&[tokens, 4, 32]);
            let [keys, values] = [(); 2].map(|()| c.random(DType::F16, &[2, 700, 2, 32]));
            let sequence = c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(i % 5 == 1)));
            let position = c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(702 - 10 * i)));
            let op = Op::CachedAttention(
                CachedAttention::default().scale(0.3).precision(Precision::Reduced).window(window).cap(cap),
            );
            c.b.push(op, &[q, keys, values, sequence, position])
        });
    }
}

#[test]
fn windows_far_apart_at_any_width() {
    for (tokens, width, window) in [(2, 2, 3u32), (5, 7, 1), (3, 20, 100), (4, 80, 3), (15, 4, 3), (15, 72, 100)] {
        check(&format!("attention {tokens} {width} in distant windows of {window}"), EXACT, |c| {
            let q = c.floats(&[tokens, 2, width]);
            let [keys, values] = [(); 2].map(|()| c.random(DType::F32, &[1, 300, 1, width]));
            let sequence = c.given(DType::I32, &[tokens], std::iter::repeat(0.0));
            let position = c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(i * 283 % 300)));
            let op =
                Op::CachedAttention(CachedAttention::default().scale(0.3).precision(Precision::Exact).window(window));
            c.b.push(op, &[q, keys, values, sequence, position])
        });
    }
}

/// Every option at once, over scattered pages of `page` slots. Values that are wider than keys have their own cache.
fn paged(tokens: usize, page: usize, [heads, kv_heads, width, value_width]: [usize; 4], dtype: DType) {
    check(&format!("paged attention {tokens} {page} {width} {value_width} {dtype}"), HALVES, |c| {
        let (own, stored) = (300usize.div_ceil(page), width.max(value_width));
        let q = c.floats(&[tokens, heads, width]);
        let [keys, values] = [width, stored].map(|width| match (dtype, [2 * own, page, kv_heads, width]) {
            (DType::I8, shape) => c.given(dtype, &shape, (0..).map(|i: i64| (i * i % 251 - 125) as f64)),
            (_, shape) => c.random(dtype, &shape),
        });
        let sequence = c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(i % 5 == 1)));
        let position = c.given(DType::I32, &[tokens], (300 - tokens..).map(|i| i as f64));
        let mut operands = AttentionOperands::new([q, keys, values, sequence, position]);
        operands.firsts = Some(c.given(DType::I32, &[tokens], (0..).map(|i| f64::from(i * 37 % 320 - 5))));
        operands.sinks = Some(c.given(DType::F32, &[heads], (0..).map(|head| f64::from(3 - head))));
        operands.pages = Some(c.given(DType::I32, &[2, own], (0..).map(|i| ((i * 7 + 3) % (2 * own)) as f64)));
        let (blocks, scales) = ([2 * own, page, kv_heads, 2], (0..).map(|i| f64::from(1 + i % 3) / 256.0));
        operands.scales = (dtype == DType::I8).then(|| [(); 2].map(|()| c.given(DType::F16, &blocks, scales.clone())));
        let attention = CachedAttention::default().scale((width as f32).powf(-0.5)).precision(Precision::Reduced);
        let (op, operands) = attention.window(200u32).value_width(value_width as u32).over(operands);
        c.b.push(op, &operands)
    });
}

#[test]
fn pages_sinks_and_other_widths() {
    for tokens in [1, 70] {
        paged(tokens, 64, [4, 2, 32, 16], DType::F16);
        paged(tokens, 7, [3, 1, 6, 10], DType::F32);
        paged(tokens, 16, [2, 2, 32, 64], DType::I8);
    }
}

#[test]
#[ignore = "sized for a GPU"]
fn the_widest_heads() {
    for tokens in [1, 16, 130] {
        for widths in [[16, 4, 256, 256], [8, 1, 512, 512], [16, 1, 576, 512], [4, 4, 192, 128]] {
            paged(tokens, 64, widths, DType::F16);
        }
        paged(tokens, 64, [8, 2, 128, 128], DType::I8);
    }
}

#[test]
fn many_tokens_of_several_sequences() {
    for precision in [Precision::Exact, Precision::Reduced] {
        attend(70, [1, 70], [4, 2, 64], precision);
        attend(37, [2, 150], [6, 2, 128], precision);
        attend(5, [2, 40], [2, 2, 48], precision);
        attend(33, [2, 40], [2, 2, 48], precision);
    }
}

#[test]
#[ignore = "sized for a GPU"]
fn attention_of_real_models() {
    for width in [64, 128] {
        attend(1, [1, 8300], [32, 8, width], Precision::Reduced);
        attend(130, [1, 8300], [8, 2, width], Precision::Reduced);
        attend(512, [1, 512], [32, 8, width], Precision::Reduced);
    }
}

fn attention_block(tokens: usize) -> u64 {
    check(&format!("attention block {tokens}"), REDUCED, |c| {
        let (x, scale) = (c.floats(&[tokens, 128]), c.floats(&[128]));
        let (cos, sin) = (c.floats(&[tokens, 16]), c.floats(&[tokens, 16]));
        let sequence = c.given(DType::I32, &[tokens], std::iter::repeat(1.0));
        let position = c.given(DType::I32, &[tokens], (3..).map(f64::from));
        let normed = c.b.rms_norm(x, scale, 1e-3)?;
        let mut projected = Vec::new();
        for (heads, turns) in [(4, true), (2, true), (2, false)] {
            let weights = c.dense(DType::F16, &[32 * heads, 128])?;
            let flat = c.b.matmul(normed, weights, true, Precision::Reduced)?;
            let split = c.b.reshape(flat, [tokens, heads, 32])?;
            projected.push(if turns { c.b.rope(split, cos, sin, true)? } else { split });
        }
        for new in &mut projected[1..] {
            let slot = c.b.module_mut().add_state("cache", Type::new(DType::F16, [2, 64, 2, 32]));
            let halves = c.b.cast(*new, DType::F16)?;
            *new = c.b.scatter_state(Combiner::Replace, slot, halves, &[sequence, position])?;
        }
        Ok(vec![c.b.cached_attention(
            [projected[0], projected[1], projected[2], sequence, position],
            0.1,
            Precision::Reduced,
        )?])
    })
}

#[test]
fn norm_projections_rope_and_cache_writes_are_one_dispatch_for_one_token() {
    assert_eq!(attention_block(1), 2);
    // The norm stands alone before tiles, which take so few tokens only on some devices.
    assert!((2..=3).contains(&attention_block(21)));
}

#[test]
fn attention_spelled_out_is_one_dispatch() {
    for (tokens, keys, precision) in
        [(1, 700, Precision::Exact), (9, 9, Precision::Exact), (37, 50, Precision::Reduced)]
    {
        let tolerance = if precision == Precision::Exact { EXACT } else { HALVES };
        let dispatches = check(&format!("plain attention {tokens}"), tolerance, |c| {
            let [q, k, v] = [(tokens, [0, 2, 1, 3]), (keys, [0, 2, 3, 1]), (keys, [0, 2, 1, 3])].map(|(len, order)| {
                let x = c.floats(&[2, len, 3, 32]);
                c.b.transpose(x, &order).unwrap()
            });
            // Every key of the second sequence is masked, as is every third of the first.
            let masks = (0..).map(|i| if i >= keys || i % 3 == 1 { f32::MIN.into() } else { 0.0 });
            let (mask, scale) = (c.given(DType::F32, &[2, 1, 1, keys], masks), c.b.literal(0.1, DType::F32)?);
            let products = c.b.matmul(q, k, false, precision)?;
            let scaled = c.b.mul(products, scale)?;
            let masked = c.b.add(scaled, mask)?;
            let weights = c.b.softmax(masked)?;
            Ok(vec![c.b.matmul(weights, v, false, precision)?])
        });
        assert_eq!(dispatches, 1);
    }
}

/// PyTorch exports its attention so.
#[test]
fn a_softmax_whose_nans_become_zeros_is_still_one_dispatch() {
    for (tokens, precision, tolerance) in
        [(3, Precision::Exact, EXACT), (40, Precision::Exact, EXACT), (40, Precision::Reduced, REDUCED)]
    {
        let dispatches = check(&format!("guarded {tokens} {precision}"), tolerance, |c| {
            let [queries, keys, values] = [tokens, 24, 24].map(|len| c.floats(&[2, len, 16]));
            let of_token = |i: usize| match (i / 24 % 3, i % 24) {
                (1, _) | (0, 5) => f64::NEG_INFINITY,
                (2, 7) => f64::NAN,
                _ => 0.0,
            };
            let mask = c.given(DType::F32, &[tokens, 24], (0..).map(of_token));
            let scores = c.b.matmul(queries, keys, true, precision)?;
            let weights = c.b.add(scores, mask).and_then(|masked| c.b.softmax(masked))?;
            let (is_nan, zero) =
                (c.b.compare(flowg_ir::CompareOp::Ne, weights, weights)?, c.b.literal(0.0, DType::F32)?);
            let guarded = c.b.select(is_nan, zero, weights)?;
            Ok(vec![c.b.matmul(guarded, values, false, precision)?])
        });
        assert_eq!(dispatches, 1);
    }
}
