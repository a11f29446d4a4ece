//! Watches a chain from another thread while it runs, and prints how long a poll takes: `poll [DEVICE]`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use flowg_ir::Tensor;
use flowg_runtime::Chain;

const STAGES: &str = "stage smooth(x) { 0.5 * (x + roll(x, 1)) } regulate { }
fn settle(start) {
    var x = start
    for turn in 0..1000 { x = smooth(x) }
    x
}";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut chain = Chain::boot(&std::env::args().nth(1).unwrap_or("auto".into()))?;
    let ramp: Vec<_> = (0..1 << 20).map(|at| at as f32).collect();
    chain.write("x", Tensor::from_f32([ramp.len()], &ramp)?)?;
    let (smooth, settle) = STAGES.split_once('\n').expect("there are two declarations");
    chain.stage(smooth, &["x"], "x", &[])?.stage(settle, &["x"], "x", &[])?;
    let mut built = chain.build()?;
    let (monitor, has_ended) = (built.monitor()?, AtomicBool::new(false));
    let (polls, seen, time) = std::thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let (mut polls, mut seen, start) = (0u32, BTreeSet::new(), Instant::now());
            while polls == 0 || !has_ended.load(Ordering::Relaxed) {
                seen.extend(monitor.poll("smooth").map(|header| header.runs));
                polls += 1;
            }
            (polls, seen.len(), start.elapsed())
        });
        let outcome = built.execute();
        has_ended.store(true, Ordering::Relaxed);
        outcome.map(|_| watcher.join().expect("polling does not panic"))
    })?;
    println!("{:?} a poll; {seen} different headers seen in {} submits", time / polls, built.receipt().submits);
    println!("{:?}", monitor.poll("smooth"));
    Ok(())
}
