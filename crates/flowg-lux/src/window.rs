//! The widgets that a program declares with the module `ui`. They travel with its [effects](crate::effects), and
//! `flowg-emit/web/window-types.d.ts` describes the same form for the page.

use flowg_ir::{DType, Tensor};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::effects::Datum;
use crate::host::{element, malformed, text};

/// The fewest runs in a second, short of none.
pub(crate) const LEAST_RATE: f64 = 1e-3;

/// A program's window.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Window {
    pub(crate) title: Option<String>,
    /// Runs in a second; with 0, there is one after each input.
    pub rate: Option<f64>,
    pub(crate) widgets: Vec<Widget>,
    /// The state that the page writes.
    pub slots: Vec<Slot>,
    /// All stages, in the order of their declarations.
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Widget {
    pub(crate) kind: String,
    pub(crate) label: String,
    /// The row, column or tab that it stands in.
    pub(crate) parent: Option<usize>,
    pub(crate) options: serde_json::Value,
    /// Which of the slots it writes.
    pub(crate) slot: Option<usize>,
    /// What it shows as text; for a table, the columns.
    pub(crate) texts: Vec<Datum>,
    /// The outputs that it draws.
    pub(crate) arrays: Vec<usize>,
}

/// A state slot of 32-bit words that only the host writes. All zeros stand for the widget's default.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Slot {
    /// Its name in the module.
    pub name: String,
    /// Its length.
    pub words: usize,
    /// How many of the first words tell of an event, such as a click. The host clears them after one run.
    pub events: usize,
    /// The type of its value, if it is a `control`.
    pub(crate) dtype: Option<DType>,
}

/// A stage, as the panel of the chain lists it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stage {
    /// Its name.
    pub name: String,
    /// Which of the slots wakes it, if it is dormant.
    pub slot: Option<usize>,
}

/// What a widget shows after a run.
#[non_exhaustive]
pub struct Content {
    /// One text in each list, or the cells of a table's column.
    pub texts: Vec<Vec<String>>,
    /// Pixels or numbers.
    pub arrays: Vec<Tensor>,
}

impl Widget {
    fn spell(&self, datum: &Datum, outputs: &[Tensor]) -> Result<Vec<String>, Error> {
        match (datum, self.options["rows"].as_u64()) {
            (Datum::Array(output, labels), Some(rows)) => {
                let column = outputs.get(*output).ok_or_else(malformed)?;
                (0..column.elements()).take(rows as usize).map(|row| element(column, row, labels, None)).collect()
            }
            _ => Ok(vec![text(datum, outputs, None)?]),
        }
    }

    fn content(&self, outputs: &[Tensor]) -> Result<Content, Error> {
        let texts = self.texts.iter().map(|datum| self.spell(datum, outputs));
        let arrays = self.arrays.iter().map(|&output| outputs.get(output).cloned().ok_or_else(malformed));
        Ok(Content { texts: texts.collect::<Result<_, _>>()?, arrays: arrays.collect::<Result<_, _>>()? })
    }
}

impl Window {
    pub(crate) fn is_empty(&self) -> bool {
        self.widgets.is_empty() && self.stages.is_empty() && self.rate.is_none() && self.title.is_none()
    }

    /// Refuses a stored window whose parts do not fit one another.
    pub fn check(&self) -> Result<(), Error> {
        let has_slots = self.stages.iter().filter_map(|stage| stage.slot).all(|slot| slot < self.slots.len());
        let has_room = self.slots.iter().all(|slot| slot.events <= slot.words);
        let has_rate = self.rate.is_none_or(|rate| rate == 0.0 || rate >= LEAST_RATE);
        (has_slots && has_room && has_rate).then_some(()).ok_or_else(malformed)
    }

    /// What each widget shows, given the outputs of a run that follow the results of `main`.
    pub fn contents(&self, outputs: &[Tensor]) -> Result<Vec<Content>, Error> {
        self.widgets.iter().map(|widget| widget.content(outputs)).collect()
    }
}
