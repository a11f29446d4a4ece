//! Fits the cost model to what the probes took.

use std::collections::{BTreeMap, BTreeSet};

use crate::costs::{Amount, Costs, Rates};

const SWEEPS: usize = 20_000;
/// How strongly a cost is shared among terms that the probes cannot tell apart.
const RIDGE: f64 = 1e-3;

/// One run of a probe.
pub(super) struct Sample {
    /// By template.
    pub(super) work: BTreeMap<String, Amount>,
    pub(super) transferred: f64,
    pub(super) seconds: f64,
    pub(super) watts: Option<f64>,
}

/// The weights, none of them negative, for which each row's weighted sum is nearest to its goal, as a share of that.
fn least_squares(rows: &[(Vec<f64>, f64)]) -> Vec<f64> {
    let columns = (0..rows[0].0.len()).map(|term| rows.iter().map(|(terms, goal)| terms[term] / goal).collect());
    let columns: Vec<Vec<f64>> = columns.collect();
    let (mut weights, mut missing) = (vec![0.0; columns.len()], vec![1.0; rows.len()]);
    for _ in 0..SWEEPS {
        for (weight, column) in weights.iter_mut().zip(&columns) {
            let length: f64 = column.iter().map(|x| x * x).sum();
            let pull: f64 = column.iter().zip(&missing).map(|(x, missing)| x * missing).sum();
            // An unused term gives NaN, and so 0.
            let next = ((*weight + pull / length) / (1.0 + RIDGE)).max(0.0);
            missing.iter_mut().zip(column).for_each(|(missing, x)| *missing -= (next - *weight) * x);
            *weight = next;
        }
    }
    weights
}

/// `prior` with its times fitted, and its energies too if every sample has a power.
pub(super) fn fit(prior: &Costs, samples: &[Sample], counter: Option<&str>) -> Costs {
    let kinds: BTreeSet<_> = samples.iter().flat_map(|sample| sample.work.keys()).collect();
    let mut costs = prior.clone();
    costs.kernels = kinds.iter().map(|&kind| (kind.clone(), prior.rates(kind))).collect();
    // The first term is the submit for times, and the time for energies. All kinds share a fixed cost, and a kind may
    // take more time than that.
    let solve = |first: fn(&Sample) -> f64, own_fixed: f64, goal: fn(&Sample) -> f64| {
        let row = |sample: &Sample| {
            let dispatches = sample.work.values().map(|amount| amount.dispatches).sum();
            let amounts = kinds.iter().map(|&kind| sample.work.get(kind).copied().unwrap_or_default());
            let own = amounts.flat_map(|amount| [own_fixed * amount.dispatches, amount.operations, amount.bytes]);
            ([first(sample), sample.transferred, dispatches].into_iter().chain(own).collect(), goal(sample))
        };
        let weights = least_squares(&samples.iter().map(row).collect::<Vec<_>>());
        let own =
            weights[3..].as_chunks().0.iter().map(|&[fixed, operation, byte]| [fixed + weights[2], operation, byte]);
        (weights[0], weights[1], own.collect::<Vec<_>>())
    };

    let seconds;
    (costs.submit.seconds, costs.transfer.seconds, seconds) = solve(|_| 1.0, 1.0, |sample| sample.seconds);
    for (Rates { dispatch, operation, byte }, fitted) in costs.kernels.values_mut().zip(seconds) {
        [dispatch.seconds, operation.seconds, byte.seconds] = fitted;
    }
    if let Some(counter) = counter.filter(|_| samples.iter().all(|sample| sample.watts.is_some())) {
        let joules;
        (costs.idle_watts, costs.transfer.joules, joules) =
            solve(|sample| sample.seconds, 0.0, |sample| sample.seconds * sample.watts.unwrap_or_default());
        for (Rates { dispatch, operation, byte }, fitted) in costs.kernels.values_mut().zip(joules) {
            [dispatch.joules, operation.joules, byte.joules] = fitted;
        }
        costs.peak_watts = 1.2 * samples.iter().filter_map(|sample| sample.watts).fold(0.0, f64::max);
        (costs.submit.joules, costs.counter) = (0.0, Some(counter.into()));
    }
    costs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Class, Hardware};

    #[test]
    fn a_device_that_follows_the_model_is_recovered() {
        let prior = Costs::prior(&Hardware::new("any", "", Class::Interpreter, 1));
        let law = |[dispatches, operations, bytes, transferred]: [f64; 4]| {
            let seconds = 2e-5 + 3e-6 * dispatches + 1e-14 * operations + 4e-13 * bytes + 1e-10 * transferred;
            let watts = 110.0 + (5e-5 * dispatches + 1e-12 * operations + 9e-11 * bytes) / seconds;
            let work = [("map".into(), Amount { dispatches, operations, bytes })].into();
            Sample { work, transferred, seconds, watts: Some(watts) }
        };
        let probes = [
            [1.0, 1.0, 8.0, 8.0],
            [99.0, 1e4, 1e4, 0.0],
            [1.0, 1e11, 1e7, 0.0],
            [2.0, 1e8, 1e9, 0.0],
            [1.0, 1e6, 1e7, 1e7],
        ];
        let (mut samples, unseen) = (probes.map(law), law([40.0, 2e10, 3e8, 1e5]));
        let costs = fit(&prior, &samples, Some("RAPL"));
        let cost = costs.of_step("map", unseen.work["map"]).plus(costs.of_runs(1.0, unseen.transferred));
        assert!((cost.seconds / unseen.seconds - 1.0).abs() < 0.01);
        assert!(
            (costs.with_idle(cost.joules, cost.seconds) / unseen.seconds / unseen.watts.unwrap() - 1.0).abs() < 0.01
        );

        samples[2].watts = None;
        let timed = fit(&prior, &samples, Some("RAPL"));
        assert_eq!(
            (timed.counter, timed.idle_watts, timed.submit.seconds),
            (None, prior.idle_watts, costs.submit.seconds)
        );
    }
}
