//! The models of a server, and the choice among them.

use std::any::Any;
use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::Error;
use crate::refusal::{Checked, Refusal};

/// The requests for one model that are parsed at once. That can be slow, as with images, and must not hold up other models.
pub(crate) const PARSERS: usize = 8;

/// What the routes have of a kind of model: the means to check a request, and the way to the model's thread.
pub(crate) trait Endpoint: Any + Send + Sync {
    /// What such a model does, as in "no model here ...".
    const PURPOSE: &str;
}

pub(crate) struct Deployed {
    pub(crate) name: Arc<str>,
    pub(crate) purpose: &'static str,
    /// One for each slot and each place in the queue.
    pub(crate) places: Arc<Semaphore>,
    pub(crate) parsers: Arc<Semaphore>,
    capacity: usize,
    endpoint: Arc<dyn Any + Send + Sync>,
}

impl Deployed {
    /// The requests that run or wait.
    pub(crate) fn requests(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    fn endpoint<E: Endpoint>(&self) -> Option<(&Self, Arc<E>)> {
        Some((self, self.endpoint.clone().downcast().ok()?))
    }
}

/// A model that has two purposes is here twice, under one name.
#[derive(Default)]
pub(crate) struct Models(Vec<Deployed>);

impl Models {
    pub(crate) fn add<E: Endpoint>(&mut self, name: &str, capacity: usize, endpoint: E) -> Result<(), Error> {
        if self.0.iter().any(|model| *model.name == *name && model.endpoint.is::<E>()) {
            return Err(Error::Name(name.into()));
        }
        let ([places, parsers], endpoint) = ([capacity, PARSERS].map(|n| Semaphore::new(n).into()), Arc::new(endpoint));
        self.0.push(Deployed { name: name.into(), purpose: E::PURPOSE, places, parsers, capacity, endpoint });
        Ok(())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Deployed> {
        self.0.iter()
    }

    /// Each name once, in the order of their addition.
    pub(crate) fn names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for model in &self.0 {
            if !names.contains(&&*model.name) {
                names.push(&*model.name);
            }
        }
        names
    }

    /// The requests that can run or wait at once.
    pub(crate) fn capacity(&self) -> usize {
        self.0.iter().map(|model| model.capacity).sum()
    }

    pub(crate) fn unknown(&self, name: &str) -> Refusal {
        Refusal::unknown_model(format!("there is no model {:?}, only {:?}", format!("{name:.100}"), self.names()))
    }

    /// Clients of other servers name a model of the Hub with its owner in front.
    fn own_name<'n>(&self, name: &'n str) -> &'n str {
        let is_known = |name: &&str| self.0.iter().any(|model| *model.name == **name);
        [name].into_iter().chain(name.rsplit('/').next()).find(is_known).unwrap_or(name)
    }

    /// The model that a request asks for. A server of one model takes any name, and a request may leave the name out if
    /// only one model has the purpose.
    pub(crate) fn choose<E: Endpoint>(&self, name: Option<&str>) -> Checked<(&Deployed, Arc<E>)> {
        let name = name.filter(|name| !name.is_empty() && self.names().len() > 1).map(|name| self.own_name(name));
        let mut suited = Vec::from_iter(self.0.iter().filter_map(Deployed::endpoint::<E>));
        let names = Vec::from_iter(suited.iter().map(|&(model, _)| &*model.name));
        suited.retain(|(model, _)| name.is_none_or(|name| *model.name == *name));
        match (suited.pop(), name) {
            (Some(only), _) if suited.is_empty() => Ok(only),
            (Some(_), _) => Err(Refusal::of_field("model", format!("is missing; name one of {names:?}"))),
            (None, None) => Err(Refusal::of_field("model", format!("cannot be served: no model here {}", E::PURPOSE))),
            (None, Some(name)) => Err(match self.0.iter().find(|model| *model.name == *name) {
                None => self.unknown(name),
                Some(Deployed { purpose, .. }) => Refusal::of_field(
                    "model",
                    format!("is {name:?}, which {purpose}; this route takes one that {}", E::PURPOSE),
                ),
            }),
        }
    }

    /// Those of one kind, by their names.
    pub(crate) fn of_kind<E: Endpoint>(&self) -> impl Iterator<Item = (&str, Arc<E>)> {
        self.0.iter().filter_map(Deployed::endpoint).map(|(model, endpoint)| (&*model.name, endpoint))
    }

    /// Waits until no request runs or waits.
    pub(crate) async fn drain(&self) {
        for model in &self.0 {
            _ = model.places.acquire_many(model.capacity as u32).await;
        }
    }
}
