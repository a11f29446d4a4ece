//! Products with packed weights of every encoding, and the fusions around them.

use std::sync::Arc;

use flowg_frontends::gguf::codecs;
use flowg_ir::{Bindings, Builder, Codec, Constant, DType, Module, Precision, Type};
use flowg_runtime::{Device, Model, Workload};

use crate::case::{EXACT, REDUCED, check};

fn codec(name: &str) -> Arc<Codec> {
    codecs().find(|codec| codec.name().eq_ignore_ascii_case(name)).unwrap()
}

#[test]
fn every_codec_decodes_exactly() {
    for codec in codecs() {
        check(&format!("rows of {}", codec.name()), 1e-6, |c| {
            let table = c.encoded(&codec, [19, 512])?;
            let rows = c.given(DType::I32, &[19], (0..).map(f64::from));
            Ok(vec![c.b.gather(table, &[rows])?])
        });
    }
}

#[test]
fn every_codec_multiplies() {
    for codec in codecs() {
        check(&format!("products with {}", codec.name()), REDUCED, |c| {
            let weights = c.encoded(&codec, [70, 768])?;
            [1, 9]
                .map(|rows| c.floats(&[rows, 768]))
                .iter()
                .map(|&x| c.b.matmul(x, weights, true, Precision::Reduced))
                .collect()
        });
    }
}

/// A computed input is stored as its matmul takes it, which on Hopper is interleaved.
#[test]
#[ignore = "sized for a GPU"]
fn every_codec_multiplies_a_computed_input() {
    for (codec, rows) in codecs().zip([5, 40, 70, 23].into_iter().cycle()) {
        check(&format!("computed input of {}", codec.name()), REDUCED, |c| {
            let (x, weights) = (c.floats(&[rows, 2, 384]), c.encoded(&codec, [70, 768])?);
            let x = c.b.silu(x)?;
            let x = c.b.reshape(x, [rows, 768])?;
            Ok(vec![c.b.matmul(x, weights, true, Precision::Reduced)?])
        });
    }
}

/// The matmul reads a copy in f16, in which a few elements overflow. The other reader must not.
#[test]
fn an_input_that_is_also_needed_whole_survives_an_overflow() {
    for (encoding, large) in [("F16", 1.0), ("F16", 3e5), ("Q4_K", 1.0), ("Q4_K", 3e5)] {
        check(&format!("twice {encoding} {large}"), REDUCED, |c| {
            let factors = (0..).map(|i| if i % 4099 == 3 { large } else { 1.0 });
            let (x, factors) = (c.floats(&[36, 1280]), c.given(DType::F32, &[36, 1280], factors));
            let mut weights = || match encoding {
                "F16" => c.dense(DType::F16, &[24, 1280]),
                _ => c.encoded(&codec(encoding), [24, 1280]),
            };
            let (first, second) = (weights()?, weights()?);
            let (scaled, offset) = (c.b.mul(x, factors)?, c.b.literal(0.25, DType::F32)?);
            let shifted = c.b.add(scaled, offset)?;
            let restored = c.b.sub(shifted, offset)?;
            Ok(vec![
                c.b.matmul(shifted, first, true, Precision::Reduced)?,
                c.b.matmul(restored, second, true, Precision::Reduced)?,
                restored,
            ])
        });
    }
}

#[test]
fn every_codec_stays_packed() -> flowg_ir::Result<()> {
    for codec in codecs() {
        let stored = |rows: usize| rows * 4096 / codec.block() * codec.bytes();
        let held = |rows: usize| {
            let mut module = Module::new();
            let mut b = Builder::new(&mut module, "main");
            let x = b.input("x", Type::new(DType::F32, [1, 4096]));
            let weights = b.constant(Constant::encoded("w", &[rows, 4096], codec.clone(), vec![0; stored(rows)])?)?;
            let product = b.matmul(x, weights, true, Precision::Reduced)?;
            b.output("y", product);
            let function = b.finish()?;
            module.add_function(function)?;
            let program = flowg_compile::compile(&module, &flowg_compile::Target::portable()).unwrap();
            let contents = (0..program.plan().buffers.len()).filter_map(|buffer| program.contents(buffer));
            let on_gpu = contents.map(flowg_compile::Contents::len).sum();
            let workload = Workload::new(Model::from_module("packed", module)).expect("main", Bindings::new());
            let on_cpu = crate::devices::processors(1)[0].1.load(&workload, &mut |_, _| ()).unwrap().device_bytes();
            flowg_ir::Result::Ok([on_gpu, on_cpu])
        };
        // What further rows take, with their results.
        for (fewer, more) in held(128)?.into_iter().zip(held(256)?) {
            let ratio = (more - fewer) as f64 / stored(128) as f64;
            assert!((1.0..=1.2).contains(&ratio), "{} takes {ratio} times its bytes", codec.name());
        }
    }
    Ok(())
}

#[test]
fn codebooks_share_a_kernel() {
    assert_eq!(feed_forward(1, [256, 512], ["IQ1_S", "IQ2_S", "F16"]), 2);
    feed_forward(40, [256, 256], ["IQ3_XXS", "IQ1_M", "TQ1_0"]);
}

#[test]
fn exact_products_round_nothing() {
    for (dtype, depth) in [(DType::F32, 37), (DType::F16, 100), (DType::BF16, 64), (DType::F16, 20000)] {
        check(&format!("exact {dtype} {depth}"), EXACT, |c| {
            let weights = c.dense(dtype, &[21, depth])?;
            [3, 6]
                .map(|rows| c.floats(&[rows, depth]))
                .iter()
                .map(|&x| c.b.matmul(x, weights, true, Precision::Exact))
                .collect()
        });
    }
}

/// A gated feed-forward block, with its norm and residual.
fn feed_forward(tokens: usize, [width, hidden]: [usize; 2], encodings: [&str; 3]) -> u64 {
    check(&format!("feed-forward {tokens} {width} {encodings:?}"), REDUCED, |c| {
        // The norm's weights lie around 1. Around 0, they would leave blocks of 32 bytes too coarse for one token's results.
        let scale = crate::case::tensor(DType::F32, &[width], (0..).map(|i| 0.75 + f64::from(i * 7 % 11) / 20.0));
        let (x, scale) = (c.floats(&[tokens, width]), c.b.constant(flowg_ir::Constant::new("scale", scale))?);
        let product = |c: &mut crate::case::Case<'_>, x, encoding, shape: [usize; 2]| {
            let weights =
                if encoding == "F16" { c.dense(DType::F16, &shape)? } else { c.encoded(&codec(encoding), shape)? };
            c.b.matmul(x, weights, true, Precision::Reduced)
        };
        let normed = c.b.rms_norm(x, scale, 1e-3)?;
        let gate = product(c, normed, encodings[0], [hidden, width])?;
        let up = product(c, normed, encodings[1], [hidden, width])?;
        let gate = c.b.silu(gate)?;
        let gated = c.b.mul(gate, up)?;
        let down = product(c, gated, encodings[2], [width, hidden])?;
        Ok(vec![c.b.add(x, down)?])
    })
}

#[test]
fn a_feed_forward_block_is_two_dispatches_for_one_token() {
    assert_eq!(feed_forward(1, [256, 512], ["Q4_K", "Q5_0", "Q6_K"]), 2);
    assert_eq!(feed_forward(1, [96, 160], ["F16", "Q8_0", "F16"]), 2);
}

#[test]
fn a_feed_forward_block_is_three_dispatches_for_many_tokens() {
    assert_eq!(feed_forward(133, [256, 512], ["Q4_K", "Q5_0", "Q6_K"]), 3);
    // Without matrices, so few tokens take the kernels of one.
    assert!((2..=3).contains(&feed_forward(7, [96, 160], ["F16", "Q8_0", "F16"])));
}

#[test]
fn workgroups_share_a_deep_matmul_with_few_results() {
    for (rows, columns, depth) in [(5, 40, 4224), (49, 72, 2304), (70, 20, 1600)] {
        check(&format!("deep {rows} {columns} {depth}"), REDUCED, |c| {
            let (x, weights, bias) =
                (c.floats(&[rows, depth]), c.dense(DType::F16, &[columns, depth])?, c.floats(&[columns]));
            let product = c.b.matmul(x, weights, true, Precision::Reduced)?;
            Ok(vec![c.b.add(product, bias)?])
        });
    }
}

/// A norm's results need no care for overflow only as long as its weights are small.
#[test]
fn large_activations_survive_a_matmul() {
    for (rows, weight) in [(6, 1.0), (6, 3e5), (80, 3e5)] {
        check(&format!("large {rows} {weight}"), REDUCED, |c| {
            let scale = crate::case::tensor(DType::F32, &[1024], (0..).map(|i| if i % 97 == 3 { weight } else { 1.0 }));
            let (x, scale) = (c.floats(&[rows, 1024]), c.b.constant(flowg_ir::Constant::new("scale", scale))?);
            let (normed, weights) = (c.b.rms_norm(x, scale, 1e-5)?, c.dense(DType::F16, &[48, 1024])?);
            Ok(vec![c.b.matmul(normed, weights, true, Precision::Reduced)?])
        });
    }
}

#[test]
#[ignore = "sized for a GPU"]
fn batches_of_sequences_and_matmuls_of_halves() {
    for tokens in [3, 16, 33, 64] {
        feed_forward(tokens, [2048, 5632], ["Q4_K", "IQ4_XS", "Q6_K"]);
        feed_forward(tokens, [576, 1536], ["F16", "Q8_0", "F16"]);
    }
    for (rows, columns, depth) in [(197, 768, 3072), (3000, 1000, 328), (300, 5000, 136), (130, 500, 9216)] {
        check(&format!("halves {rows} {columns} {depth}"), REDUCED, |c| {
            let (x, weights) = (c.random(DType::F16, &[rows, depth]), c.dense(DType::F16, &[columns, depth])?);
            Ok(vec![c.b.matmul(x, weights, true, Precision::Reduced)?])
        });
    }
}

#[test]
#[ignore = "sized for a GPU"]
fn feed_forward_blocks_of_real_models() {
    for tokens in [1, 512] {
        feed_forward(tokens, [576, 1536], ["Q8_0"; 3]);
        feed_forward(tokens, [2048, 8192], ["F16"; 3]);
        feed_forward(tokens, [2048, 8192], ["Q4_K"; 3]);
        feed_forward(tokens, [4096, 14336], ["Q4_K", "Q4_K", "Q6_K"]);
    }
}

#[test]
#[ignore = "sized for a GPU"]
fn output_heads_of_real_models() {
    check("output head", REDUCED, |c| {
        let (x, weights) = (c.floats(&[1, 2048]), c.encoded(&codec("Q6_K"), [128_256, 2048])?);
        Ok(vec![c.b.matmul(x, weights, true, Precision::Reduced)?])
    });
}

#[test]
fn a_reduced_product_takes_any_depth_and_views() {
    check("ragged", REDUCED, |c| {
        let (x, zero, weights) =
            (c.floats(&[49, 3, 5]), c.b.literal(0.0, DType::F32)?, c.dense(DType::F32, &[20, 147])?);
        let x = c.b.silu(x)?;
        let padded = c.b.pad(x, zero, 2, 2, 1)?;
        let turned = c.b.transpose(padded, &[2, 1, 0])?;
        let rows = c.b.reshape(turned, [8, 147])?;
        Ok(vec![c.b.matmul(rows, weights, true, Precision::Reduced)?])
    });
}

#[test]
fn sliding_windows_are_never_stored() {
    let dispatches = check("convolution", REDUCED, |c| {
        let (x, zero, weights) = (c.floats(&[21, 16]), c.b.literal(0.0, DType::F32)?, c.dense(DType::F32, &[24, 48])?);
        let padded = c.b.pad(x, zero, 0, 1, 1)?;
        let [place, tap] = [0, 1].map(|axis| c.b.iota(flowg_ir::Type::new(DType::I32, [21, 3]), axis).unwrap());
        let at = c.b.add(place, tap)?;
        let windows = c.b.gather(padded, &[at])?;
        let rows = c.b.reshape(windows, [21, 48])?;
        Ok(vec![c.b.matmul(rows, weights, true, Precision::Reduced)?, c.b.reduce(flowg_ir::ReduceOp::Max, windows, 1)?])
    });
    assert_eq!(dispatches, 2);
}
