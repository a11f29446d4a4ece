//! The tensors that a checkpoint holds in another shape or with other values than GGUF does.

use std::collections::BTreeMap;

use flowg_ir::{Constant, Tensor};

use super::config::Layout;
use super::tensors::transposed;
use crate::error::{Fault, refuse, room_for};

type Tensors = BTreeMap<String, Constant>;

/// What is particular to a family's tensors.
#[derive(Clone, Copy)]
pub(super) enum Form {
    /// The weights of a norm are what is added to one.
    NormsFromZero,
    /// A Mamba-2 mixer, whose norm has so many groups.
    Mamba { groups: usize },
    /// The plain matrices of experts have a row for each input.
    ExpertsByInput,
    /// They may have, which their shapes tell.
    ExpertsEitherWay { hidden: usize },
    /// Latent attention, which projects the keys and then the values of each head in one matrix.
    LatentHeads { heads: usize, key_width: usize },
}

/// Whether a setting gives the model a tensor.
pub(super) struct Implied {
    pub(super) key: &'static str,
    pub(super) tensor: String,
    pub(super) is_there: bool,
}

/// Changes each tensor whose name ends so. An encoded one is decoded.
fn change(
    tensors: &mut Tensors,
    ending: &str,
    to: impl Fn(&str, Tensor) -> Result<Tensor, Fault>,
) -> Result<(), Fault> {
    for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.ends_with(ending)) {
        let changed = to(name, tensor.to_tensor()).map_err(|fault| fault.within(format_args!("tensor {name:?}")))?;
        *tensor = Constant::new(name, changed);
    }
    Ok(())
}

fn mapped(tensor: &Tensor, to: fn(f32) -> f32) -> Result<Tensor, Fault> {
    Ok(Tensor::from_f32(tensor.shape(), &tensor.to_f32().into_iter().map(to).collect::<Vec<_>>())?)
}

fn reshaped(tensor: Tensor, shape: &[usize]) -> Result<Tensor, Fault> {
    Ok(Tensor::from_bytes(tensor.dtype(), shape, tensor.bytes().clone())?)
}

/// Each matrix of a stack, transposed.
fn each_transposed(stack: Tensor) -> Result<Tensor, Fault> {
    let &[count @ (1..), rows @ (1..), columns @ (1..)] = stack.shape() else { return Ok(stack) };
    let (size, mut all) = (stack.bytes().len() / count, room_for(stack.bytes().len())?);
    for start in (0..count).map(|matrix| matrix * size) {
        let matrix = Tensor::from_bytes(stack.dtype(), [rows, columns], stack.bytes().slice(start..start + size))?;
        all.extend_from_slice(transposed(&matrix)?.bytes());
    }
    Ok(Tensor::from_bytes(stack.dtype(), [count, columns, rows], all)?)
}

/// Transposes the plain matrices of the experts whose stack ends so, if its shape `is_by_input`.
fn turn_experts(tensors: &mut Tensors, ending: &str, is_by_input: impl Fn(&[usize]) -> bool) -> Result<(), Fault> {
    for (name, stack) in tensors.iter_mut().filter(|(name, _)| name.ends_with(ending)) {
        if stack.codec().is_none() && is_by_input(&stack.shape()) {
            *stack = Constant::new(name, each_transposed(stack.to_tensor())?);
        }
    }
    Ok(())
}

/// Gives each head its own two matrices, with which the KV cache holds only the latent vector. An encoded matrix stays
/// whole, since the one for the keys is transposed.
fn split_heads(tensors: &mut Tensors, heads: usize, key_width: usize) -> Result<(), Fault> {
    let is_plain = |name: &String, both: &mut Constant| name.ends_with(".attn_kv_b.weight") && both.codec().is_none();
    for (name, both) in tensors.extract_if(.., is_plain).collect::<Vec<_>>() {
        let (rows, rank) = match both.shape()[..] {
            [rows @ (1..), rank @ (1..)] if rows.is_multiple_of(heads) && rows / heads > key_width => {
                (rows / heads, rank)
            }
            ref shape => refuse!(Malformed, "tensor {name:?} has shape {shape:?}, which does not fit {heads} heads"),
        };
        let (dtype, line) = (both.ty().dtype(), rank * both.ty().dtype().bytes());
        let (keys, values): (Vec<_>, Vec<_>) =
            both.data().chunks(rows * line).map(|head| head.split_at(key_width * line)).unzip();
        let keys = each_transposed(Tensor::from_bytes(dtype, [heads, key_width, rank], keys.concat())?)?;
        let values = Tensor::from_bytes(dtype, [heads, rows - key_width, rank], values.concat())?;
        for (module, tensor) in [("attn_k_b", keys), ("attn_v_b", values)] {
            let name = name.replace("attn_kv_b", module);
            tensors.insert(name.clone(), Constant::new(name, tensor));
        }
    }
    Ok(())
}

impl Form {
    fn apply(self, tensors: &mut Tensors) -> Result<(), Fault> {
        const GATE_UP: &str = ".ffn_gate_up_exps.weight";
        const DOWN: &str = ".ffn_down_exps.weight";
        match self {
            Self::NormsFromZero => change(tensors, "_norm.weight", |name, weights| match name.contains(".ssm_norm.") {
                true => Ok(weights),
                false => mapped(&weights, |weight| 1.0 + weight),
            }),
            Self::Mamba { groups } => {
                for ending in [".ssm_a", ".ssm_d"] {
                    change(tensors, ending, |_, heads| reshaped(heads.clone(), &[heads.elements(), 1]))?;
                }
                change(tensors, ".ssm_norm.weight", |_, all| {
                    reshaped(all.clone(), &[groups, all.elements() / groups.max(1)])
                })
            }
            Self::ExpertsByInput => {
                [GATE_UP, DOWN].iter().try_for_each(|ending| turn_experts(tensors, ending, |_| true))
            }
            Self::ExpertsEitherWay { hidden } => {
                turn_experts(tensors, GATE_UP, |shape| shape.get(1) != Some(&(2 * hidden)))?;
                turn_experts(tensors, DOWN, |shape| shape.get(2) != Some(&hidden))
            }
            Self::LatentHeads { heads, key_width } => split_heads(tensors, heads, key_width),
        }
    }
}

/// Holds the tensors against what the settings imply, and gives them the form that they have in GGUF.
pub(super) fn apply(layout: &Layout, tensors: &mut Tensors) -> Result<(), Fault> {
    if let Some(Implied { key, tensor, is_there }) =
        layout.implied.iter().find(|implied| tensors.contains_key(&implied.tensor) != implied.is_there)
    {
        let (article, fact) = if *is_there { ("a", "none") } else { ("no", "one") };
        refuse!(
            Malformed,
            "by {key:?} in config.json there is {article} tensor {tensor:?}, but the weights have {fact}; \
             --ignore-key {key} goes by the weights"
        );
    }
    for ending in [".ssm_conv1d.weight", ".shortconv.conv.weight"] {
        change(tensors, ending, |_, tensor| match *tensor.shape() {
            [channels, 1, taps] => reshaped(tensor, &[channels, taps]),
            _ => Ok(tensor),
        })?;
    }
    change(tensors, ".ssm_a", |_, logarithms| mapped(&logarithms, |logarithm| -logarithm.exp()))?;
    layout.forms.iter().try_for_each(|form| form.apply(tensors))
}
