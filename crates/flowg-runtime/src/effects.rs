//! What a model declares that it does besides computing, and whether it may.

use std::collections::BTreeSet;

use flowg_io::Datum;
use flowg_ir::{FunctionGraph, Op};
use flowg_lux::Host;
use flowg_rights::{Effect, Rights};

use crate::model::Origin;
use crate::{Error, Model, Result};

fn add_kernels(graph: &FunctionGraph, effects: &mut BTreeSet<Effect>) {
    let (mut pending, mut seen) = (vec![graph], std::collections::HashSet::new());
    while let Some(graph) = pending.pop() {
        // Bodies are shared, so there may be far more paths to them than bodies.
        for node in graph.nodes().iter().filter(|node| seen.insert(&raw const **node)) {
            pending.extend(node.op().bodies().iter().map(|body| &**body));
            if let Op::Custom(custom) = node.op() {
                effects.extend(custom.kernel().map(|_| Effect::Kernel(custom.name().into())));
                pending.extend(custom.body());
            }
        }
    }
}

impl Model {
    fn kernels(&self) -> BTreeSet<Effect> {
        let mut effects = BTreeSet::new();
        self.module().iter().flat_map(|module| module.functions()).for_each(|graph| add_kernels(graph, &mut effects));
        effects
    }

    /// What a device asks before it loads the model.
    pub(crate) fn check_kernels(&self) -> Result<()> {
        self.kernels().iter().try_for_each(|effect| self.check(effect))
    }

    /// The files that it reads and writes, the hosts that it asks, and its custom kernels.
    pub fn effects(&self) -> Result<BTreeSet<Effect>> {
        let mut effects = self.kernels();
        if let Some(host) = Host::of(self.metadata())? {
            effects.extend(host.sources().map(|(_, source)| Effect::reading(source)));
            effects.extend(host.destinations().map(|path| Effect::Write(path.into())));
        }
        Ok(effects)
    }

    /// The same model with these rights. One from a file has none at first, and one made in memory only its kernels.
    /// A Lux source has all, whatever is given here.
    #[must_use]
    pub fn with_rights(mut self, rights: Rights) -> Self {
        self.rights = rights;
        self
    }

    /// Whoever runs a Lux source can read what it does.
    fn is_source(&self) -> bool {
        matches!(self.origin, Origin::Lux(_))
    }

    fn check(&self, effect: &Effect) -> Result<()> {
        match self.rights.check(effect) {
            Err(cause) if !self.is_source() => Err(Error::Denied(format!("{}: {cause}", self.name()))),
            _ => Ok(()),
        }
    }

    /// Refuses a model that may not run its kernels or write its files. Reads are checked when they happen.
    pub fn check_rights(&self) -> Result<()> {
        let is_certain = |effect: &&Effect| matches!(effect, Effect::Kernel(_) | Effect::Write(_));
        self.effects()?.iter().filter(is_certain).try_for_each(|effect| self.check(effect))
    }

    /// Reads the files and URLs that a compiled Lux program names, for those of its inputs that are not `given`.
    pub fn read_sources(&self, given: &[(String, Datum)]) -> Result<Vec<(String, Datum)>> {
        let Some(host) = Host::of(self.metadata())?.filter(|_| !self.is_source()) else { return Ok(vec![]) };
        let is_open = |input: &str| given.iter().all(|(name, _)| name != input);
        let sources: BTreeSet<_> =
            host.sources().filter(|(input, _)| is_open(input)).map(|(_, source)| source).collect();
        sources.iter().try_for_each(|source| self.check(&Effect::reading(source)))?;
        let mut read = Vec::new();
        for source in sources {
            let inputs = host.read(source, &flowg_io::fetch_directly(source)?)?.into_iter();
            read.extend(inputs.filter(|(input, _)| is_open(input)).map(|(input, tensor)| (input, tensor.into())));
        }
        Ok(read)
    }
}
