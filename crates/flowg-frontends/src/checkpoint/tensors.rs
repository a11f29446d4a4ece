//! The tensors of a checkpoint, under the names and in the shapes that GGUF has for them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use flowg_ir::{Bytes, Constant, Tensor};
use rayon::prelude::*;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;
use serde_json::Value;

use super::config::Layout;
use super::json::Object;
use super::names::{self, translate};
use super::quantized::{Matrix, Parts, Raw};
use crate::error::{Error, Fault, InFile, Result, refuse, require};
use crate::gguf::Container;
use crate::graft::like;

pub(super) fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
    if single.exists() {
        return Ok(vec![single]);
    } else if !index.exists() {
        return Err(
            Fault::Unsupported("the folder has no model.safetensors, nor an index of its parts".into()).in_file(folder)
        );
    }
    let listing = Object::read(&index, &[])?;
    let beside = |name: &'_ Value| {
        name.as_str()
            .filter(|name| Path::new(name).file_name().is_some_and(|last| last == *name))
            .map(|name| folder.join(name))
    };
    let parts: Option<BTreeSet<_>> =
        listing.peek("weight_map").as_object().and_then(|map| map.values().map(beside).collect());
    parts
        .map(Vec::from_iter)
        .ok_or_else(|| Fault::Malformed("\"weight_map\" must name files in the same folder".into()).in_file(&index))
}

pub(super) fn transposed(matrix: &Tensor) -> Result<Tensor, Fault> {
    let (&[rows @ (1..), columns], size) = (matrix.shape(), matrix.dtype().bytes()) else { return Ok(matrix.clone()) };
    let (from, mut to) = (matrix.bytes(), vec![0; matrix.bytes().len()]);
    // Several columns at a time use all of each cache line.
    to.par_chunks_mut(16 * rows * size).enumerate().for_each(|(strip, to)| {
        for row in 0..rows {
            let elements = from[(row * columns + 16 * strip) * size..].chunks(size);
            to.chunks_mut(rows * size)
                .zip(elements)
                .for_each(|(line, element)| line[row * size..][..size].copy_from_slice(element));
        }
    });
    from.release(0..from.len());
    Ok(Tensor::from_bytes(matrix.dtype(), [columns, rows], to)?)
}

pub(super) type Found = BTreeMap<String, BTreeMap<Option<usize>, Constant>>;

/// The tensors of a safetensors file.
pub(super) fn listed(file: &Bytes) -> Result<Vec<Raw>, Fault> {
    if file.starts_with(b"version https://git-lfs") {
        refuse!(Malformed, "it is a Git LFS pointer; fetch the weights with `git lfs pull`");
    }
    let (header, table) = SafeTensors::read_metadata(file)
        .map_err(|cause| Fault::Malformed(format!("it is truncated, or no safetensors file: {cause}")))?;
    let raw = |(name, info): (String, &TensorInfo)| {
        let (start, end) = info.data_offsets;
        Raw {
            name,
            dtype: info.dtype,
            shape: info.shape.clone(),
            data: file.slice(8 + header + start..8 + header + end),
        }
    };
    Ok(BTreeMap::from_iter(table.tensors()).into_iter().map(raw).collect())
}

/// Files a tensor under the name that GGUF has for it.
pub(super) fn insert(found: &mut Found, tensor: Constant) -> Result<(), Fault> {
    let name = tensor.name().to_owned();
    let Some((own, expert)) = translate(&name) else {
        refuse!(Unsupported, "tensor {name:?} has no place in a language model of this type")
    };
    require!(found.entry(own).or_default().insert(expert, tensor).is_none(), "tensor {name:?} appears twice");
    Ok(())
}

fn read_file(file: &Bytes, layout: &Layout, parts: &mut Parts<'_>, found: &mut Found) -> Result<(), Fault> {
    for raw in listed(file)?.into_iter().filter(|raw| !names::takes_no_part(&raw.name, &layout.left_out)) {
        let Some(raw) = parts.offer(raw)? else { continue };
        let (name, mut tensor) = (raw.name.clone(), raw.floats()?);
        if name.contains(".c_") {
            tensor = transposed(&tensor)?;
        }
        insert(found, Constant::new(name, tensor))?;
    }
    Ok(())
}

/// One tensor as it is, or those of all experts as one.
pub(super) fn stacked(name: &str, parts: BTreeMap<Option<usize>, Constant>) -> Result<Constant, Fault> {
    let first = parts.values().next().expect("a name comes with a tensor");
    let is_alike = |part: &Constant| (part.ty(), part.codec()) == (first.ty(), first.codec());
    if parts.len() == 1 && parts.contains_key(&None) {
        return Ok(like(first, name, first.shape(), first.data().clone())?);
    } else if !parts.iter().zip(0..).all(|((&number, part), i)| number == Some(i) && is_alike(part)) {
        refuse!(Malformed, "the experts of {name:?} are not all there, or differ in their types");
    }
    let bytes = parts.values().map(|part| &part.data()[..]).collect::<Vec<_>>().concat();
    parts.values().for_each(|part| part.data().release(0..part.data().len()));
    Ok(like(first, name, [vec![parts.len()], first.shape()].concat(), bytes)?)
}

/// Holds the tensors against what the configuration says of them.
fn reconcile(found: &mut Found, layout: &Layout) -> Result<(), Fault> {
    match layout.is_tied {
        Some(false) => require!(found.contains_key("output.weight"), "tensor \"lm_head.weight\" is missing"),
        // Of two tied matrices, either may be the one that is stored.
        Some(true) if !found.contains_key("token_embd.weight") => {
            found.remove("output.weight").and_then(|head| found.insert("token_embd.weight".into(), head));
        }
        _ => {}
    }
    for (key, start) in &layout.without_biases {
        require!(
            !found.keys().any(|name| name.contains(&format!(".{start}")) && name.ends_with(".bias")),
            "config.json says that {key:?} is false, but the weights have such biases; --ignore-key {key} uses them"
        );
    }
    Ok(())
}

/// Gives the matrices whose columns have an order of their own.
fn gather(
    mut found: Found,
    parts: Parts<'_>,
    layout: &Layout,
    container: &mut Container,
) -> Result<Vec<Matrix>, Fault> {
    let mut matrices = parts.matrices()?;
    matrices.iter().try_for_each(|matrix| insert(&mut found, matrix.weights.clone()))?;
    matrices.retain(|matrix| matrix.order.is_some());
    reconcile(&mut found, layout)?;
    let mut add = |tensor: Constant| match container.tensors.insert(tensor.name().into(), tensor) {
        Some(earlier) => refuse!(Malformed, "tensor {:?} appears twice", earlier.name()),
        None => Ok(()),
    };
    for (name, parts) in found {
        add(stacked(&name, parts)?)?;
    }
    Ok(matrices)
}

/// Fills the container, and gives what [`gather`] does.
pub(super) fn read(folder: &Path, layout: &Layout, container: &mut Container) -> Result<Vec<Matrix>> {
    let (mut found, mut parts) = (Found::new(), Parts::new(layout.quantization.as_ref()));
    for path in files(folder)? {
        let file = Bytes::map(&path).map_err(Error::Unreadable)?;
        read_file(&file, layout, &mut parts, &mut found).map_err(|fault| fault.in_file(&path))?;
    }
    gather(found, parts, layout, container).map_err(|fault| fault.in_file(folder))
}
