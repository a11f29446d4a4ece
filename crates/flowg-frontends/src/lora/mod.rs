//! LoRA adapters. A matmul with a matrix `W` becomes `x Wᵀ + scale × (x Aᵀ) Bᵀ`, so `W` stays as it is, packed or not.

mod gguf;
mod rows;

use std::collections::BTreeMap;
use std::path::Path;

use flowg_ir::{Bytes, Constant, DType, Metadata, Module, Precision, Rewriter, Value};

use crate::checkpoint::peft;
use crate::error::{Error, Fault, Result, refuse, require};
use crate::gguf::{Container, Options};
use crate::graft::{self, Reader, Use};

const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

pub(crate) enum Scale {
    One,
    OverRank(f64),
    OverRoot(f64),
}

pub(crate) struct Adapter {
    /// What a GGUF adapter is for. One from PEFT does not say, and has its rows as a checkpoint does.
    pub(crate) architecture: Option<String>,
    pub(crate) scale: Scale,
    /// `NAME.lora_a` and `NAME.lora_b`, for the tensors of GGUF. The embedding's `A` has a row for each token.
    pub(crate) factors: Vec<Constant>,
}

/// What an adapter needs to know of the model's file.
pub(crate) struct Base {
    architecture: String,
    is_checkpoint: bool,
    tensors: BTreeMap<String, Constant>,
    /// Those of the architecture's settings that describe attention, without their prefix.
    attention: Metadata,
}

impl Base {
    pub(crate) fn of(container: &Container, architecture: &str) -> Self {
        let (mut attention, prefix) = (Metadata::new(), format!("{architecture}.attention."));
        for (key, value) in container.metadata.iter() {
            key.strip_prefix(&prefix).into_iter().for_each(|key| attention.set(key, value.clone()));
        }
        let (is_checkpoint, tensors) = (container.is_checkpoint, container.tensors.clone());
        Self { architecture: architecture.into(), is_checkpoint, tensors, attention }
    }

    /// What the model multiplies the matmuls of some weights by, as with NVFP4. An update must not be.
    fn factor_of(&self, weights: &str) -> Result<f64, Fault> {
        let Some(scale) = self.tensors.get(&weights.replace(".weight", ".scale")) else { return Ok(1.0) };
        match scale.to_tensor().to_f64()[..] {
            [factor] if factor.is_normal() => Ok(factor),
            _ => refuse!(Unsupported, "tensor {weights:?} cannot have an adapter beside {:?}", scale.name()),
        }
    }
}

/// Adds the adapters that the options name to a module that was built from `base`.
pub(crate) fn add(module: &mut Module, base: &Base, options: &Options) -> Result<(), Fault> {
    for path in &options.adapters {
        let adapter = Adapter::read(path, &options.ignored_keys).map_err(|error| match error {
            Error::Unsupported { .. } => Fault::Unsupported(format!("adapter {error}")),
            _ => Fault::Malformed(format!("adapter {error}")),
        })?;
        adapter.apply(base, module).map_err(|fault| fault.within(format_args!("adapter {}", path.display())))?;
    }
    Ok(())
}

struct Update {
    a: Constant,
    b: Constant,
    scale: f64,
}

/// The updates of one tensor. A tied embedding is both looked up and multiplied.
#[derive(Default)]
struct Updates {
    of_lookups: Option<Update>,
    of_matmuls: Option<Update>,
}

impl Adapter {
    fn read(path: &Path, ignored: &[String]) -> Result<Self> {
        if !path.is_dir() && Bytes::map(path).map_err(Error::Unreadable)?.starts_with(b"GGUF") {
            gguf::read(path, ignored)
        } else {
            peft::read(path, ignored)
        }
    }

    /// The factors of each tensor that they change.
    fn pairs(&self) -> Result<BTreeMap<&str, [&Constant; 2]>, Fault> {
        let mut halves = BTreeMap::<_, [Option<&Constant>; 2]>::new();
        for factor in &self.factors {
            match factor.name().rsplit_once(".lora_") {
                Some((name, which @ ("a" | "b")))
                    if factor.ty().dtype().is_float() && factor.ty().dtype() != DType::F64 =>
                {
                    halves.entry(name).or_default()[usize::from(which == "b")] = Some(factor);
                }
                _ => refuse!(Unsupported, "tensor {:?} is neither an A nor a B of LoRA", factor.name()),
            }
        }
        require!(!halves.is_empty(), "it has no tensors");
        let whole = |(name, halves): (_, [_; 2])| match halves {
            [Some(a), Some(b)] => Ok((name, [a, b])),
            _ => refuse!(Malformed, "it has only one of the two factors for {name:?}"),
        };
        halves.into_iter().map(whole).collect()
    }

    fn updates<'a>(&'a self, base: &Base) -> Result<BTreeMap<&'a str, Updates>, Fault> {
        if let Some(own) = self.architecture.as_ref().filter(|&own| *own != base.architecture) {
            refuse!(
                Unsupported,
                "it is for another model, of the architecture {own:?} and not {:?}",
                base.architecture
            );
        }
        let mut all = BTreeMap::<_, Updates>::new();
        for (name, [a, b]) in self.pairs()? {
            let stored = if name == OUTPUT && !base.tensors.contains_key(name) { EMBEDDING } else { name };
            let Some(shape) = base.tensors.get(stored).map(Constant::shape) else {
                refuse!(
                    Unsupported,
                    "it is for another model, or changes what cannot be adapted: there is no matrix {name:?}"
                );
            };
            let rank = b.shape().last().copied().unwrap_or(0);
            let needed = match shape[..] {
                [tokens, width] if name == EMBEDDING => [vec![tokens, rank], vec![width, rank]],
                [ref stack @ .., rows, columns] => {
                    [[stack, &[rank, columns]].concat(), [stack, &[rows, rank]].concat()]
                }
                _ => refuse!(Unsupported, "it changes tensor {name:?}, which is no matrix"),
            };
            if rank == 0 || needed != [a.shape(), b.shape()] {
                let (a, b) = (a.shape(), b.shape());
                refuse!(
                    Unsupported,
                    "it is for another model: factors of {a:?} and {b:?} do not fit {name:?} of {shape:?}"
                );
            }
            let scale = match self.scale {
                Scale::One => 1.0,
                Scale::OverRank(alpha) => alpha / rank as f64,
                Scale::OverRoot(alpha) => alpha / (rank as f64).sqrt(),
            };
            let scale = scale / base.factor_of(name)?;
            let is_alike = self.architecture.is_none() == base.is_checkpoint;
            let b = if is_alike { b.clone() } else { rows::as_in(base, name, b)? };
            let updates = all.entry(stored).or_default();
            let place = if name == EMBEDDING { &mut updates.of_lookups } else { &mut updates.of_matmuls };
            *place = Some(Update { a: a.clone(), b, scale });
        }
        Ok(all)
    }

    fn apply(&self, base: &Base, module: &mut Module) -> Result<(), Fault> {
        let graft = |updates: BTreeMap<&str, Updates>| {
            let (tensors, updates): (Vec<_>, Vec<_>) =
                updates.into_iter().map(|(name, own)| (&base.tensors[name], own)).unzip();
            graft::onto_uses(module, &tensors, "an adapter", |r, used| updates[used.tensor].add_to(r, used).map(Some))
        };
        self.updates(base).and_then(graft)
    }
}

/// A part of the first axis.
fn part(whole: &Constant, rows: &std::ops::Range<usize>) -> flowg_ir::Result<Constant> {
    let mut shape = whole.shape();
    let size = whole.data().len() / std::mem::replace(&mut shape[0], rows.len());
    graft::like(whole, whole.name(), shape, whole.data().slice(rows.start * size..rows.end * size))
}

impl Updates {
    /// The result of the node at hand, with its update.
    fn add_to(&self, r: &mut Rewriter<'_>, Use { rows, reader, .. }: &Use) -> flowg_ir::Result<Value> {
        let operands = r.operands().to_vec();
        let plain = r.keep(&operands)?[0];
        let update = if let Reader::Gather = reader { &self.of_lookups } else { &self.of_matmuls };
        let Some(Update { a, b, scale }) = update else { return Ok(plain) };
        let [a, b] = match reader {
            Reader::Gather => [part(a, rows)?, b.clone()],
            Reader::MatMul(_) => [a.clone(), part(b, rows)?],
            Reader::ExpertMatMul(_) => [part(a, rows)?, part(b, rows)?],
        };
        let (a, b, scale) = (r.constant(a)?, r.constant(b)?, r.literal(*scale, DType::F32)?);
        let multiply = |r: &mut Rewriter<'_>, x, factor| match *reader {
            Reader::Gather => r.matmul(x, factor, true, Precision::Exact),
            Reader::MatMul(precision) => r.matmul(x, factor, true, precision),
            Reader::ExpertMatMul(precision) => r.expert_matmul(x, factor, operands[2], precision),
        };
        let narrow =
            if let Reader::Gather = reader { r.gather(a, &operands[1..])? } else { multiply(r, operands[0], a)? };
        let narrow = r.cast(narrow, DType::F32)?;
        let scaled = r.mul(narrow, scale)?;
        let (dtype, wide) = (r.ty(plain).dtype(), multiply(r, scaled, b)?);
        let plain = r.cast(plain, DType::F32)?;
        let sum = r.add(plain, wide)?;
        r.cast(sum, dtype)
    }
}
