//! One way of laying a workload over the devices, with what it would cost.

use flowg_ir::Bindings;

use super::assign::Homes;
use super::sketch::{Sketch, sizes};
use super::split::{Route, Stage, split};
use super::survey::Survey;
use crate::energy::Cost;
use crate::{DeviceInfo, Model, Objective, Result, Workload};

pub(super) struct Layout {
    /// What each device loads, if anything.
    pub(super) shares: Vec<Option<(Workload, Sketch)>>,
    /// One for each announced function.
    pub(super) routes: Vec<Route>,
    /// Whether one device loads the workload as it is.
    pub(super) is_whole: bool,
}

impl Layout {
    pub(super) fn whole(workload: &Workload, devices: &[DeviceInfo], device: usize) -> Result<Self> {
        let mut shares: Vec<_> = devices.iter().map(|_| None).collect();
        shares[device] = Some((workload.clone(), Sketch::of(workload, &devices[device])?));
        let route = |(function, _): &(String, Bindings)| {
            let (name, (inputs, symbols, outputs, nodes)) = (function.clone(), Default::default());
            let stages = vec![Stage { name, device, level: 0, inputs, symbols, outputs, nodes }];
            Route { function: function.clone(), inputs: vec![], outputs: vec![], stages }
        };
        Ok(Self { shares, routes: workload.expected.iter().map(route).collect(), is_whole: true })
    }

    pub(super) fn cut(
        workload: &Workload,
        devices: &[DeviceInfo],
        surveys: &[Survey<'_>],
        homes: &Homes,
    ) -> Result<Self> {
        let (modules, routes) = split(workload.model.graph()?, surveys, homes, devices.len())?;
        let mut shares = Vec::new();
        for (device, module) in modules.into_iter().enumerate() {
            let mut expected = Vec::new();
            for route in &routes {
                let largest =
                    workload.expected.iter().filter(|(name, _)| *name == route.function).map(|(_, sizes)| sizes);
                let own = route.stages.iter().filter(|stage| stage.device == device);
                expected.extend(own.flat_map(|stage| largest.clone().map(|sizes| (stage.name.clone(), sizes.clone()))));
            }
            let share =
                Workload { model: Model::from_module(workload.model.name(), module), expected, ..workload.clone() };
            let sketch = (!share.expected.is_empty()).then(|| Sketch::of(&share, &devices[device])).transpose()?;
            shares.push(sketch.map(|sketch| (share, sketch)));
        }
        Ok(Self { shares, routes, is_whole: false })
    }

    pub(super) fn bytes(&self, device: usize) -> u64 {
        self.shares[device].as_ref().map_or(0, |(_, sketch)| sketch.bytes)
    }

    /// A stage's cost and dispatches, and whether a counter is behind its joules.
    pub(super) fn of_stage(&self, stage: &Stage, sizes: &Bindings) -> ((Cost, usize), bool) {
        let figures = |(_, sketch): &(_, Sketch)| (sketch.run(&stage.name, sizes), sketch.costs.counter.is_some());
        self.shares[stage.device].as_ref().map(figures).unwrap_or_default()
    }

    /// One run. The stages of a level take as long as the slowest.
    pub(super) fn of_route(&self, route: &Route, sizes: &Bindings) -> Cost {
        let beside = |a: Cost, b: Cost| Cost { seconds: a.seconds.max(b.seconds), joules: a.joules + b.joules };
        let level =
            |stages: &[Stage]| stages.iter().map(|stage| self.of_stage(stage, sizes).0.0).fold(Cost::default(), beside);
        route.stages.chunk_by(|a, b| a.level == b.level).map(level).fold(Cost::default(), Cost::plus)
    }

    /// One run of each announced function, in the objective's unit.
    pub(super) fn cost(&self, workload: &Workload, objective: Objective) -> f64 {
        self.routes.iter().map(|route| objective.of(self.of_route(route, &sizes(workload, &route.function)))).sum()
    }
}
