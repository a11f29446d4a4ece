//! What a model declares that it does besides computing, and whether it may.

use std::collections::{BTreeMap, BTreeSet};

use flowg_io::{Datum, url};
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

    /// The URLs that a Lux program reads and that, once it is compiled, [`Sources`] has to give it whole.
    pub fn withheld_sources(&self) -> Result<Vec<String>> {
        Ok(Host::of(self.metadata())?.iter().flat_map(Host::withheld).map(Into::into).collect())
    }

    /// Reads the files and URLs that a compiled Lux program names, for those of its inputs that are not `given`.
    pub fn read_sources(&self, given: &[(String, Datum)]) -> Result<Vec<(String, Datum)>> {
        self.read_sources_with(given, &Sources::new())
    }

    /// The same, with some of them found elsewhere.
    pub fn read_sources_with(&self, given: &[(String, Datum)], sources: &Sources) -> Result<Vec<(String, Datum)>> {
        let Some(host) = Host::of(self.metadata())?.filter(|_| !self.is_source()) else {
            let refusal = || Error::Input(format!("{}: only a compiled Lux program takes sources", self.name()));
            return sources.given.is_empty().then(Vec::new).ok_or_else(refusal);
        };
        let mut open: Vec<_> = self.signatures().into_iter().take(1).flat_map(|signature| signature.inputs).collect();
        open.retain(|(input, _)| given.iter().all(|(name, _)| name != input));
        let (names, found) = (open.iter().map(|(name, _)| &**name).collect::<BTreeSet<_>>(), sources.assign(&host)?);
        let (mut places, withheld) = (BTreeMap::new(), host.withheld());
        for (_, source) in host.sources().filter(|(input, _)| names.contains(input)) {
            let place = found.get(source).copied().or((!withheld.contains(&source)).then_some(source));
            let place = place.ok_or_else(|| {
                Error::Input(format!(
                    "{}: it reads {source}, and holds neither the password nor the query of that URL; give the whole \
                     source with --source URL",
                    self.name()
                ))
            })?;
            if places.insert(source, place).is_none() {
                self.check(&Effect::reading(place))?;
                host.check_order(source, place)?;
            }
        }
        let files = places.into_iter().map(|(source, place)| Ok((source, sources.fetch(place)?)));
        let inputs = host.read(&open, &files.collect::<Result<_>>()?)?;
        Ok(inputs.into_iter().map(|(input, tensor)| (input, tensor.into())).collect())
    }
}

/// Where a compiled Lux program finds what it reads, if that is not where it says. It holds no URL's password or query.
#[derive(Clone, Default)]
pub struct Sources {
    given: Vec<String>,
    encoding: Option<String>,
}

impl Sources {
    /// All is read from where the program says.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `NAME=SOURCE`: a path or a URL in place of the one that the program calls NAME. A URL alone stands for the
    /// next that differs from it only in its password and its query.
    #[must_use]
    pub fn with(mut self, source: impl Into<String>) -> Self {
        self.given.push(source.into());
        self
    }

    /// The encoding of the texts for which the program names none.
    #[must_use]
    pub fn encoding(self, label: impl Into<String>) -> Self {
        Self { encoding: Some(label.into()), ..self }
    }

    /// What each stands for, by the program's name of that.
    fn assign<'a>(&'a self, host: &'a Host) -> Result<BTreeMap<&'a str, &'a str>> {
        let (names, mut found) = (host.sources().map(|(_, source)| source).collect::<BTreeSet<_>>(), BTreeMap::new());
        let named =
            |text: &'a str| names.iter().find_map(|&name| Some((name, text.strip_prefix(name)?.strip_prefix('=')?)));
        found.extend(self.given.iter().filter_map(|text| named(text)));
        for text in self.given.iter().filter(|text| named(text).is_none()) {
            let fits = |name: &&str| !found.contains_key(name) && url::shortened(name) == url::shortened(text);
            let name = host.withheld().into_iter().find(fits).ok_or_else(|| {
                let names: Vec<_> = names.iter().map(|name| url::masked(name)).collect();
                Error::Input(format!(
                    "{} is none of the program's sources, {names:?}; give NAME=SOURCE",
                    url::masked(text)
                ))
            })?;
            found.insert(name, text);
        }
        Ok(found)
    }

    fn fetch(&self, place: &str) -> Result<flowg_io::Source> {
        Ok(self.encoding.iter().try_fold(flowg_io::fetch_directly(place)?, |file, label| file.with_encoding(label))?)
    }
}
