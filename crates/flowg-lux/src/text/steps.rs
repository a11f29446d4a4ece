//! The texts of one run of a compiled program: those of its files, its own, and what its functions make of them.

use std::collections::BTreeMap;

use flowg_ir::Tensor;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Answer, Function, MAX_PAIRS, distinct, keyed_tables, pair, spelled, unpair};
use crate::host::{malformed, tensor, words};
use crate::labels::Labels;
use crate::{Error, ErrorKind};

/// Where the texts of an array come from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Origin {
    /// The input that a column of a file fills.
    Column(String),
    Listed(Vec<String>),
    /// The step whose answers fill this input.
    Step(String),
    /// Any text that is known by then.
    Any,
}

/// What the host computes for the graph to look up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Step {
    /// Its input has the answer for an empty cell, and then that for each code.
    Apply { function: Function, to: Vec<Origin> },
    /// The texts of two arrays, joined. If they are `aligned`, each has one origin, and only their rows meet.
    Join { parts: [Vec<Origin>; 2], aligned: bool },
    /// The elements of a column of a file, as they print.
    Spell { column: String, labels: Labels, decimals: Option<u8> },
}

impl Step {
    /// The input for the keys, of a step that has some.
    pub(crate) fn keys_input(input: &str) -> String {
        format!("{input}.keys")
    }
}

/// Data, by the names of inputs.
type Inputs = Vec<(String, Tensor)>;

/// The numbers of the texts that an origin has.
#[derive(Default)]
struct Domain {
    members: Vec<i32>,
    /// That of each row of a file, or -1.
    rows: Option<Vec<i32>>,
}

/// What a step has found, while texts have their numbers and not yet their codes.
enum Found {
    Answers(Vec<(i32, Answer)>),
    Keyed(Vec<(i64, i32)>),
}

/// Texts, numbered as they come.
#[derive(Default)]
pub(crate) struct Texts {
    all: Vec<String>,
    numbers: HashMap<String, i32>,
    domains: BTreeMap<Origin, Domain>,
}

fn mapped(codes: &[i32], table: &[i32]) -> Vec<i32> {
    codes.iter().map(|&code| usize::try_from(code).map_or(-1, |code| table[code])).collect()
}

impl Texts {
    fn number(&mut self, text: &str) -> i32 {
        self.numbers.get(text).copied().unwrap_or_else(|| {
            self.all.push(text.into());
            *self.numbers.entry(text.into()).or_insert(self.all.len() as i32 - 1)
        })
    }

    /// Adds the input whose `codes` are places in `texts`.
    pub(crate) fn add(&mut self, input: &str, codes: &[i32], texts: &[String]) {
        let members: Vec<_> = texts.iter().map(|text| self.number(text)).collect();
        self.domains.insert(Origin::Column(input.into()), Domain { rows: Some(mapped(codes, &members)), members });
    }

    fn members(&mut self, origins: &[Origin]) -> Result<Vec<i32>, Error> {
        let mut members = Vec::new();
        for origin in origins {
            match origin {
                Origin::Any => members.extend(0..self.all.len() as i32),
                Origin::Listed(texts) => members.extend(texts.iter().map(|text| self.number(text))),
                _ => members.extend(&self.domains.get(origin).ok_or_else(malformed)?.members),
            }
        }
        Ok(distinct(members))
    }

    fn rows(&self, origins: &[Origin]) -> Option<&[i32]> {
        let [only] = origins else { return None };
        self.domains.get(only)?.rows.as_deref()
    }

    fn apply(&mut self, function: &Function, to: &[Origin]) -> Result<(Found, Domain), Error> {
        let function = function.prepared().map_err(|cause| Error::new(ErrorKind::Malformed, cause))?;
        let members = self.members(to)?;
        let answers: Vec<_> = members.into_iter().map(|x| (x, function.apply(&self.all[x as usize]))).collect();
        let mut table = vec![-1; self.all.len()];
        for (number, answer) in &answers {
            table[*number as usize] = answer.text().map_or(-1, |text| self.number(text));
        }
        let rows = self.rows(to).filter(|_| function.result().1.are_texts()).map(|rows| mapped(rows, &table));
        table.retain(|&number| number >= 0);
        Ok((Found::Answers(answers), Domain { members: table, rows }))
    }

    /// Numbers the text of each key. The `rows` of a file have such keys, or none.
    fn keyed(
        &mut self,
        keys: Vec<i64>,
        rows: Option<Vec<i64>>,
        text: impl Fn(&Self, i64) -> Result<Option<String>, Error>,
    ) -> Result<(Found, Domain), Error> {
        let mut entries = Vec::new();
        for key in keys {
            entries.extend(text(self, key)?.map(|text| (key, self.number(&text))));
        }
        let numbers: HashMap<_, _> = entries.iter().copied().collect();
        let rows = rows.map(|rows| rows.iter().map(|key| numbers.get(key).copied().unwrap_or(-1)).collect());
        Ok((Found::Keyed(entries), Domain { members: numbers.into_values().collect(), rows }))
    }

    fn join(&mut self, [left, right]: &[Vec<Origin>; 2], is_aligned: bool) -> Result<(Found, Domain), Error> {
        let rows = self.rows(left).zip(self.rows(right)).filter(|_| is_aligned);
        let rows = rows.map(|(left, right)| Vec::from_iter(left.iter().zip(right).map(|(&a, &b)| pair(a, b))));
        let keys = match &rows {
            Some(rows) => distinct(rows.iter().copied().filter(|&key| key >= 0)),
            None => {
                let (left, right) = (self.members(left)?, self.members(right)?);
                if left.len().saturating_mul(right.len()) > MAX_PAIRS {
                    let (left, right) = (left.len(), right.len());
                    let cause = format!("{left} and {right} texts make too many pairs; compile the program again");
                    return Err(Error::new(ErrorKind::Stale, cause));
                }
                left.iter().flat_map(|&a| right.iter().map(move |&b| pair(a, b))).collect()
            }
        };
        self.keyed(keys, rows, |texts, key| Ok(Some(unpair(key).map(|number| &*texts.all[number]).concat())))
    }

    /// Takes the steps, each with the name of its input, and sorts all texts. It gives those, and the inputs: the codes
    /// of all that were added, and what the steps have found. `column` gives the data of any other input.
    pub(crate) fn finish(
        mut self,
        steps: &[(String, Step)],
        column: impl Fn(&str) -> Option<Tensor>,
    ) -> Result<(Vec<String>, Inputs), Error> {
        let mut all_found = Vec::new();
        for (input, step) in steps {
            let (found, domain) = match step {
                Step::Apply { function, to } => self.apply(function, to)?,
                Step::Join { parts, aligned } => self.join(parts, *aligned)?,
                Step::Spell { column: name, labels, decimals } => {
                    let cause = format!("input {name:?} becomes text, so it must come from a table");
                    let values = column(name).ok_or(Error::new(ErrorKind::Input, cause))?;
                    let rows: Vec<_> = words(&values).map(u64::cast_signed).collect();
                    let text = |_: &Self, bits| spelled(bits, values.dtype(), labels, *decimals);
                    self.keyed(distinct(rows.iter().copied()), Some(rows), text)?
                }
            };
            self.domains.insert(Origin::Step(input.clone()), domain);
            all_found.push(found);
        }

        let mut order = Vec::from_iter(0..self.all.len());
        order.sort_unstable_by_key(|&number| &self.all[number]);
        let mut codes = vec![0; order.len()];
        order.iter().zip(0..).for_each(|(&number, code)| codes[number] = code);
        let mut inputs = Vec::new();
        for (origin, domain) in &self.domains {
            if let (Origin::Column(input), Some(rows)) = (origin, &domain.rows) {
                inputs.push((input.clone(), Tensor::from_i32([rows.len()], &mapped(rows, &codes))?));
            }
        }
        for ((input, step), found) in steps.iter().zip(all_found) {
            inputs.extend(self.tables(input, step, found, &codes)?);
        }
        Ok((order.into_iter().map(|number| std::mem::take(&mut self.all[number])).collect(), inputs))
    }

    /// The inputs of a step, given the code for each number.
    fn tables(&self, input: &str, step: &Step, found: Found, codes: &[i32]) -> Result<Inputs, Error> {
        match (step, found) {
            (Step::Apply { function, .. }, Found::Answers(answers)) => {
                let function = function.prepared().map_err(|_| malformed())?;
                let bits = function.bits(|text| codes[self.numbers[text] as usize]);
                let mut table = vec![bits(&Answer::Null); 1 + codes.len()];
                answers.iter().for_each(|(number, answer)| table[1 + codes[*number as usize] as usize] = bits(answer));

                Ok(vec![(input.into(), tensor(function.result().0, &[table.len()], table.into_iter())?)])
            }
            (_, Found::Keyed(mut entries)) => {
                for (key, number) in &mut entries {
                    if let Step::Join { .. } = step {
                        let [left, right] = unpair(*key).map(|number| codes[number]);
                        *key = pair(left, right);
                    }
                    *number = codes[*number as usize];
                }
                entries.sort_unstable();
                let [keys, table] = keyed_tables(entries.into_iter())?;
                Ok(vec![(input.into(), table), (Step::keys_input(input), keys)])
            }
            (_, Found::Answers(_)) => unreachable!("only a function gives answers"),
        }
    }
}
