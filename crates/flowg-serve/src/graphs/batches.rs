//! Stacking the inputs of several requests, and parting the outputs.

use flowg_ir::{Dim, Tensor, Type};
use flowg_runtime::{Error, Signature};

/// Requests join a batch while it has no more rows and bytes of inputs than these.
const MOST_ROWS: usize = 256;
const MOST_BYTES: usize = 32 << 20;

/// Which ports of a function with independent rows have those rows. The others are the same for a whole batch.
pub(super) struct Stacking {
    inputs: Vec<bool>,
    outputs: Vec<bool>,
    most_rows: usize,
}

fn with_rows(like: &Tensor, rows: usize) -> Vec<usize> {
    [&[rows], &like.shape()[1..]].concat()
}

impl Stacking {
    /// `most` is the bound of the symbol `rows`, if it has one.
    pub(super) fn new(signature: &Signature, rows: &str, most: Option<i64>) -> Self {
        let has_rows = |(_, ty): &(String, Type)| ty.shape().first().and_then(Dim::as_symbol) == Some(rows);
        let [inputs, outputs] =
            [&signature.inputs, &signature.outputs].map(|ports| ports.iter().map(has_rows).collect());
        Self { inputs, outputs, most_rows: most.map_or(MOST_ROWS, |most| MOST_ROWS.min(most as usize)) }
    }

    pub(super) fn rows(&self, request: &[Tensor]) -> usize {
        request.iter().zip(&self.inputs).find(|(_, has_rows)| **has_rows).map_or(0, |(input, _)| input.shape()[0])
    }

    /// Whether `next` can join the requests of a batch, of which there is at least one.
    pub(super) fn fits(&self, batch: &[&[Tensor]], next: &[Tensor]) -> bool {
        let all = || batch.iter().copied().chain([next]);
        let is_alike = |((a, b), has_rows): ((&Tensor, &Tensor), &bool)| match has_rows {
            true => a.shape()[1..] == b.shape()[1..],
            false => a == b,
        };
        all().all(|request| self.rows(request) > 0)
            && all().map(|request| self.rows(request)).sum::<usize>() <= self.most_rows
            && all().flatten().map(|input| input.bytes().len()).sum::<usize>() <= MOST_BYTES
            && batch[0].iter().zip(next).zip(&self.inputs).all(is_alike)
    }

    pub(super) fn stack(&self, batch: &[&[Tensor]]) -> Result<Vec<Tensor>, Error> {
        let rows = batch.iter().map(|request| self.rows(request)).sum();
        let stacked = |(port, first): (usize, &Tensor)| {
            if !self.inputs[port] {
                return Ok(first.clone());
            }
            let bytes = Vec::from_iter(batch.iter().map(|request| &request[port].bytes()[..])).concat();
            Ok(Tensor::from_bytes(first.dtype(), with_rows(first, rows), bytes)?)
        };
        batch[0].iter().enumerate().map(stacked).collect()
    }

    /// The outputs of each request, from those of the batch.
    pub(super) fn part(&self, outputs: &[Tensor], batch: &[&[Tensor]]) -> Result<Vec<Vec<Tensor>>, Error> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for rows in batch.iter().map(|request| self.rows(request)) {
            let own = |(output, has_rows): (&Tensor, &bool)| {
                if !has_rows {
                    return Ok(output.clone());
                }
                let row = output.bytes().len() / output.shape()[0];
                let bytes = output.bytes().slice(start * row..(start + rows) * row);
                Tensor::from_bytes(output.dtype(), with_rows(output, rows), bytes)
            };
            parts.push(outputs.iter().zip(&self.outputs).map(own).collect::<Result<_, _>>()?);
            start += rows;
        }
        Ok(parts)
    }
}
