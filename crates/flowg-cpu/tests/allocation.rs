//! Alone in its program, since it counts the allocations of every thread.

use std::alloc::System;
use std::sync::Arc;

use flowg_cpu::{Machine, Processor};
use flowg_ir::{
    Bindings, Builder, Codec, Combiner, Constant, DType, Field, FieldKind, Module, Piece, Precision, Result, Tensor,
    Type,
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// A step of greedy decoding: it takes its token and position from state, and leaves the next ones there.
fn decoder() -> Result<Module> {
    let (mut module, mut rng) = (Module::new(), fastrand::Rng::with_seed(3));
    let [token, position] = ["token", "position"].map(|name| module.add_state(name, Type::new(DType::I32, [1])));
    let cache = module.add_state("cache", Type::new(DType::F16, [1, 300, 4, 64]));
    let code = Field::new(FieldKind::Signed, [Piece::new(8, (0..32).map(|i| 8 * i))])?;
    let (codec, bytes) = (Arc::new(Codec::new("bytes", 32, code, [])?), std::iter::repeat_with(|| rng.u8(..)));
    let mut b = Builder::new(&mut module, "step");
    let table =
        b.constant(Constant::encoded("table", &[2000, 256], codec, bytes.take(2000 * 256).collect::<Vec<_>>())?)?;
    let scale = b.constant(Constant::new("scale", Tensor::from_f32([256], &[0.1; 256])?))?;
    let (last, at, one) = (b.state(token)?, b.state(position)?, b.literal(1, DType::I32)?);
    let (x, sequence, next) = (b.gather(table, &[last])?, b.sub(at, at)?, b.add(at, one)?);
    let x = b.rms_norm(x, scale, 1e-5)?;
    let heads = b.reshape(x, [1, 4, 64])?;
    let halves = b.cast(heads, DType::F16)?;
    let seen = b.scatter_state(Combiner::Replace, cache, halves, &[sequence, at])?;
    let mixed = b.cached_attention([heads, seen, seen, sequence, at], 0.125, Precision::Reduced)?;
    let mixed = b.reshape(mixed, [1, 256])?;
    let logits = b.matmul(mixed, table, true, Precision::Reduced)?;
    let best = b.argmax(logits)?;
    b.assign(token, best)?;
    b.assign(position, next)?;
    b.output("position", next);
    let function = b.finish()?;
    module.add_function(function)?;
    Ok(module)
}

#[test]
fn only_the_first_step_allocates() {
    let (processor, sizes) = (Processor::detect().unwrap().with_threads(3).unwrap(), Bindings::new());
    let mut machine = Machine::load(processor, &decoder().unwrap(), &sizes, &[], &mut |_, _| ()).unwrap();
    let mut allocations = || {
        let region = Region::new(ALLOCATOR);
        (0..50).for_each(|_| machine.run("step", &[], &sizes).unwrap());
        region.change().allocations + region.change().reallocations
    };
    // A thread that starts late allocates for itself, once, so one round of the later ones must be clean.
    let rounds = [(); 5].map(|()| allocations());
    assert!(rounds[0] > 0 && rounds[1..].contains(&0), "{rounds:?}");
    assert_eq!(machine.outputs().unwrap()[0].to_i32(), [250]);
}
