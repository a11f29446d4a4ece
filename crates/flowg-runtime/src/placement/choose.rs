//! Weighs the layouts: the whole graph on each device, as much as fits on each in turn, and independent parts apart.

use flowg_compile::node_refusal;
use flowg_ir::Op;

use super::assign::{components, fill};
use super::detach::detach_small_state;
use super::layout::Layout;
use super::survey::Survey;
use crate::{DeviceInfo, DeviceKind, EnergyEstimate, Error, Objective, Result, Workload};

/// The most independent parts that are weighed one by one.
const MOST_PARTS: usize = 8;
/// A cut that nothing forces must cost no more than this share of the best whole layout.
const WORTH_A_CUT: f64 = 0.8;
/// The most times that a device's share shrinks to leave room for working memory.
const SHRINKS: usize = 20;

pub(super) struct Choice<'a> {
    pub(super) workload: &'a Workload,
    pub(super) devices: &'a [DeviceInfo],
    /// The bytes that each device has.
    pub(super) room: &'a [u64],
    /// Without one, devices are preferred in their order.
    pub(super) objective: Option<Objective>,
    /// What was found, for the user.
    pub(super) reasons: Vec<String>,
}

fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).clamp(1, 3);
    format!("{:.1} {}iB", bytes as f64 / f64::from(1 << (10 * power)), ["K", "M", "G"][power as usize - 1])
}

impl Choice<'_> {
    /// The first device that lacks room for its share.
    fn overfull(&self, layout: &Layout) -> Option<usize> {
        (0..self.devices.len()).find(|&device| layout.bytes(device) > self.room[device])
    }

    fn cost(&self, layout: &Layout) -> f64 {
        layout.cost(self.workload, self.objective.unwrap_or_default())
    }

    fn note(&mut self, what: &str, layout: &Layout) {
        let milliseconds = 1e3 * layout.cost(self.workload, Objective::Latency);
        let energy = EnergyEstimate::new(layout.cost(self.workload, Objective::Energy), false);
        self.reasons.push(format!("{what} would take {milliseconds:.3} ms and {energy}"));
    }

    fn whole(&mut self, device: usize, layout: Result<Layout>) -> Result<Layout> {
        let id = &self.devices[device].id;
        let layout = layout.inspect_err(|cause| self.reasons.push(format!("{id} cannot run it all: {cause}")))?;
        if self.overfull(&layout).is_some() {
            let (needed, room) = (size(layout.bytes(device)), size(self.room[device]));
            let cause = self.reasons.push_mut(format!("{id} cannot hold it all: it needs {needed}, and has {room}"));
            return Err(Error::Device(format!("{}: {cause}", self.workload.model.name())));
        }
        self.note(&format!("all of it on {id}"), &layout);
        Ok(layout)
    }

    /// As much as the first device can run and hold, then the same for the next.
    fn filled(&self, surveys: &[Survey<'_>]) -> Option<Layout> {
        let supports = |device: usize, survey: &Survey<'_>, node: &flowg_ir::Node| match node.op() {
            _ if let Some(target) = &self.devices[device].target => node_refusal(survey.graph, node, target).is_none(),
            Op::Custom(custom) => custom.body().is_some(),
            _ => true,
        };
        let module = self.workload.model.module()?;
        let sizes = self.workload.usual().iter().chain(self.workload.reserved.iter()).collect();
        let mut room = self.room.to_vec();
        for round in 0..SHRINKS {
            let homes = fill(module, surveys, &sizes, &room, &supports);
            let layout = Layout::cut(self.workload, self.devices, surveys, &homes).ok()?;
            let Some(device) = self.overfull(&layout) else {
                return Some(layout).filter(|layout| layout.shares.iter().flatten().count() > 1);
            };
            let excess = (layout.bytes(device) - self.room[device]).max((self.room[device] / 128) << round.min(3));
            room[device] = room[device].saturating_sub(excess);
        }
        None
    }

    /// Each independent part of a lone function, the costliest first, on the device where it adds the least.
    fn apart(&self, surveys: &[Survey<'_>], objective: Objective) -> Option<Layout> {
        let [survey] = surveys else { return None };
        let (parts, count) = components(survey);
        if !(2..=MOST_PARTS).contains(&count) {
            return None;
        }
        let mut costs = vec![vec![]; count];
        for device in self.devices {
            let layout =
                Layout::cut(self.workload, &vec![device.clone(); count], surveys, &vec![parts.clone()]).ok()?;
            let sizes = super::sketch::sizes(self.workload, survey.graph.name());
            for (part, costs) in costs.iter_mut().enumerate() {
                let stages = layout.routes[0].stages.iter().filter(|stage| stage.device == part);
                costs.push(stages.map(|stage| objective.of(layout.of_stage(stage, &sizes).0.0)).sum::<f64>());
            }
        }
        let (mut order, least) =
            (Vec::from_iter(0..count), |part: usize| costs[part].iter().copied().fold(f64::MAX, f64::min));
        order.sort_by(|&a, &b| least(b).total_cmp(&least(a)));
        let (mut homes, mut busy) = (vec![0; count], vec![0.0; self.devices.len()]);
        for part in order {
            let total = |&device: &usize| {
                costs[part][device] + if objective == Objective::Latency { busy[device] } else { 0.0 }
            };
            homes[part] = (0..busy.len()).min_by(|a, b| total(a).total_cmp(&total(b)))?;
            busy[homes[part]] += costs[part][homes[part]];
        }
        homes.iter().find(|&&home| home != homes[0])?;
        let layout =
            Layout::cut(self.workload, self.devices, surveys, &vec![parts.iter().map(|&part| homes[part]).collect()]);
        layout.ok().filter(|layout| self.overfull(layout).is_none())
    }

    /// The layouts that can run, the best first.
    pub(super) fn rank(&mut self) -> Result<Vec<Layout>> {
        let (workload, devices) = (self.workload, self.devices);
        let wholes: Vec<_> = std::thread::scope(|scope| {
            let others = (1..devices.len()).map(|device| scope.spawn(move || Layout::whole(workload, devices, device)));
            let (others, first) = (others.collect::<Vec<_>>(), Layout::whole(workload, devices, 0));
            let others = others.into_iter().map(|other| other.join().unwrap_or_else(|p| std::panic::resume_unwind(p)));
            std::iter::once(first).chain(others).collect()
        });
        let wholes: Vec<_> =
            wholes.into_iter().enumerate().map(|(device, layout)| self.whole(device, layout)).collect();
        let (is_forced, mut ranked, mut refusal) = (wholes[0].is_err(), Vec::new(), None);
        for whole in wholes {
            match whole {
                Ok(layout) => ranked.push((self.cost(&layout), layout)),
                Err(cause) => refusal = Some(cause),
            }
        }

        let may_cut = devices.len() > 1 && devices.iter().all(|device| device.kind != DeviceKind::Reference);
        if let Some(module) = workload.graph().ok().filter(|_| may_cut && (is_forced || self.objective.is_some())) {
            let module = if is_forced { detach_small_state(&module)? } else { module };
            match (Survey::all(&module), self.objective) {
                (Err(cause), _) => self.reasons.push(format!("it stays whole, since {cause}")),
                (Ok(surveys), _) if is_forced => {
                    if let Some(layout) = self.filled(&surveys) {
                        self.note(&format!("as much as possible on {}", devices[0].id), &layout);
                        ranked.insert(0, (self.cost(&layout), layout));
                    }
                }
                (Ok(surveys), objective) => {
                    if let Some(layout) = self.apart(&surveys, objective.unwrap_or_default()) {
                        self.note("its independent parts on different devices", &layout);
                        ranked.push((self.cost(&layout) / WORTH_A_CUT, layout));
                    }
                }
            }
        }
        if self.objective.is_some() {
            ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        }
        if ranked.len() > 1 {
            self.reasons.push(String::from(match self.objective {
                None => "the devices are preferred in their order",
                Some(Objective::Energy) => "the least energy decides",
                Some(Objective::Latency) => "the least time decides",
            }));
        }
        match refusal.filter(|_| ranked.is_empty()) {
            Some(cause) => Err(cause),
            None => Ok(ranked.into_iter().map(|(_, layout)| layout).collect()),
        }
    }
}
