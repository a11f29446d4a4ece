//! The loops of each kind of group. Each template gives the number of programs to launch.

use flowg_compile::schedule::{Branch, Sink, Template};
use flowg_ir::{CachedAttention, Combiner, DType, Dim, Node, Op, Precision, ReduceOp};

use super::elements::adds_atomically;
use super::kernel::Kernel;
use super::scalar::register;

/// The elements in a tile of a map or a reduction.
const TILE: i64 = 1024;
/// The least side of a tile that `tl.dot` takes.
const LEAST_DOT: i64 = 16;

/// The power of two that covers a length, within bounds.
fn side(length: &Dim, least: i64, most: i64) -> i64 {
    length.as_const().map_or(most, |length| ((length.max(1) as u64).next_power_of_two() as i64).clamp(least, most))
}

fn elements(shape: &[Dim]) -> Dim {
    shape.iter().product()
}

fn inserted(outer: &[String], axis: usize, i: &str) -> Vec<String> {
    [&outer[..axis], &[i.to_owned()], &outer[axis..]].concat()
}

/// A tile's positions along one of its two axes, and which of them exist.
#[derive(Clone)]
struct Span {
    index: String,
    exists: String,
}

impl<'a> Kernel<'a> {
    pub(super) fn write_group(&mut self) -> Dim {
        let (group, program) = (&self.task.group, self.variable("tl.program_id(0)"));
        let branch = &group.branches[0];
        match group.template {
            Template::Map => self.map(branch, &program),
            Template::Reduce => self.reduce(branch, &program),
            Template::Scan => self.scan(branch, &program),
            Template::Matvec | Template::Matmul | Template::TileMatmul => {
                group.branches.iter().fold(Dim::from(0), |start, branch| {
                    let (count, first) =
                        (self.tiles(branch).iter().map(|(count, _)| count).product::<Dim>(), self.dim(&start));
                    let end = self.dim(&(&start + &count));
                    self.scope(&format!("if ({program} >= {first}) & ({program} < {end}):"), |k| {
                        let own = k.val(format!("{program} - {first}"));
                        k.matmul(branch, &own);
                    });
                    start + count
                })
            }
            Template::Attention | Template::TileAttention => self.attention(branch, &program),
            Template::LongScan | Template::Radix | Template::Custom => unreachable!("the target has no passes"),
            Template::Sort | Template::Recurrence | Template::Each => unreachable!("the legalizer spells these out"),
        }
    }

    fn node(&self, number: usize) -> &'a Node {
        &self.graph.nodes()[number]
    }

    /// `size` positions from `start` on, as rows if `axis` is 0 and else as columns.
    fn span(&mut self, axis: usize, start: &str, size: i64, end: &str) -> Span {
        let index = self.val(format!("{start} + tl.arange(0, {size})[{}]", [":, None", "None, :"][axis]));
        Span { exists: self.val(format!("{index} < {end}")), index }
    }

    fn both(&mut self, rows: &Span, columns: &Span) -> String {
        self.val(format!("{} & {}", rows.exists, columns.exists))
    }

    fn map(&mut self, branch: &Branch, program: &str) -> Dim {
        let source = branch.sink.source(self.graph);
        let (shape, dtype) = (self.shape(source), self.graph.ty(source).dtype());
        // The axes of a scatter's updates that are taken in turn, since they may go to the same place.
        let serial = match branch.sink {
            Sink::Scatter(_, Combiner::Replace) | Sink::Fill(..) => None,
            Sink::Scatter(_, Combiner::Add) if adds_atomically(dtype) => None,
            Sink::Scatter(node, _) => Some(self.shape(self.node(node).operands()[2]).len()),
        };
        let (ordered, parallel) = shape.split_at(serial.unwrap_or(0));
        let (size, count) = (side(&elements(parallel), 1, TILE), self.count(parallel));
        let flat = self.val(format!("{program} * {size} + tl.arange(0, {size})"));
        let (mask, folded) = (self.val(format!("{flat} < {count}")), [elements(ordered), elements(parallel)]);
        if serial.is_some() {
            let end = self.count(ordered);
            self.repeat(&end, 1, |k, iteration| {
                k.write(branch, &folded, &[iteration.into(), flat], &mask);
                k.line("tl.debug_barrier()");
            });
        } else {
            self.write(branch, &folded[1..], &[flat], &mask);
        }
        folded[1].ceil_div(&size.into())
    }

    /// A program's lines along `axis` of `shape`: their span and index, the tile's two sides, and the programs.
    fn lines(&mut self, shape: &[Dim], axis: usize, program: &str) -> (Span, Vec<String>, [i64; 2], Dim) {
        let others = [&shape[..axis], &shape[axis + 1..]].concat();
        let width = side(&shape[axis], 1, if axis + 1 == shape.len() { TILE } else { 32 });
        let (height, count) = (side(&elements(&others), 1, TILE / width), self.count(&others));
        let rows = self.span(0, &format!("{program} * {height}"), height, &count);
        let outer = self.unflatten(&others, &rows.index);
        (rows, outer, [height, width], elements(&others).ceil_div(&height.into()))
    }

    /// One pass for each reduction, and one more if the result spreads over the line again.
    fn reduce(&mut self, branch: &Branch, program: &str) -> Dim {
        let first = self.node(branch.anchors[0]);
        let (&Op::Reduce { axis, .. }, shape) = (first.op(), self.shape(first.operands()[0])) else {
            unreachable!("the legalizer spells out norms and arg max")
        };
        let (rows, outer, [height, width], programs) = self.lines(shape, axis, program);
        let length = self.count(&shape[axis..=axis]);
        for node in branch.anchors.iter().map(|&anchor| &self.graph.nodes()[anchor]) {
            let (&Op::Reduce { op, .. }, dtype) = (node.op(), self.graph.ty(node.operands()[0]).dtype()) else {
                unreachable!("only reductions share a line")
            };
            let (start, all) =
                (self.literal(op.identity(dtype), dtype), format!("tl.zeros([{height}, {width}], tl.int32) == 0"));
            let totals = self.variable(&format!("tl.where({all}, {start}, {start})"));
            self.repeat(&length, width, |k, first| {
                let columns = k.span(1, first, width, &length);
                let element = k.at(node.operands()[0], &inserted(&outer, axis, &columns.index));
                let merged = Self::binary(op.step(), &totals, &element, dtype);
                k.line(&format!("{totals} = tl.where({}, {merged}, {totals})", columns.exists));
            });
            let total = self.fold_columns(op, &totals, dtype);
            self.held.insert(node.results()[0], total);
        }
        if self.graph.ty(branch.sink.source(self.graph)).elements() == elements(shape) {
            self.repeat(&length, width, |k, first| {
                let columns = k.span(1, first, width, &length);
                let mask = k.both(&rows, &columns);
                k.write(branch, shape, &inserted(&outer, axis, &columns.index), &mask);
            });
        } else {
            self.write(branch, self.shape(first.results()[0]), &outer, &rows.exists);
        }
        programs
    }

    fn fold_columns(&mut self, op: ReduceOp, tile: &str, dtype: DType) -> String {
        let tile =
            if dtype.is_float() || dtype.bytes() >= 4 { tile.into() } else { self.val(format!("{tile}.to(tl.int32)")) };
        let mut total = match op {
            ReduceOp::Product => format!("tl.reduce({tile}, 1, product)[:, None]"),
            _ => format!("tl.{op}({tile}, 1)[:, None]"),
        };
        if dtype.is_float() && matches!(op, ReduceOp::Min | ReduceOp::Max) {
            // Triton's extrema pass over a NaN.
            total += &format!(" + tl.sum(tl.where({tile} != {tile}, {tile}, 0), 1)[:, None]");
        }
        self.narrow(&total, dtype)
    }

    /// A running sum, tile by tile.
    fn scan(&mut self, branch: &Branch, program: &str) -> Dim {
        let node = self.node(branch.anchors[0]);
        let (&Op::Scan { axis, .. }, ty) = (node.op(), self.graph.ty(node.operands()[0])) else {
            unreachable!("the anchor is a scan")
        };
        let (rows, outer, [height, width], programs) = self.lines(ty.shape(), axis, program);
        let wide =
            if ty.dtype().is_float() || ty.dtype().bytes() >= 4 { register(ty.dtype()) } else { "tl.int32".into() };
        let (length, before) =
            (self.count(&ty.shape()[axis..=axis]), self.variable(&format!("tl.zeros([{height}, 1], {wide})")));
        self.repeat(&length, width, |k, first| {
            let columns = k.span(1, first, width, &length);
            let (mask, index) = (k.both(&rows, &columns), inserted(&outer, axis, &columns.index));
            let element = k.at(node.operands()[0], &index);
            let tile = k.val(format!("tl.where({mask}, {element}.to({wide}), 0)"));
            let running = k.variable(&format!("{before} + tl.cumsum({tile}, 1)"));
            let running = k.narrow(&running, ty.dtype());
            k.held.insert(node.results()[0], running);
            k.write(branch, ty.shape(), &index, &mask);
            k.line(&format!("{before} += tl.sum({tile}, 1)[:, None]"));
        });
        programs
    }

    /// For a matmul's batch, rows and columns: how many tiles there are, and their side.
    fn tiles(&self, branch: &Branch) -> [(Dim, i64); 3] {
        let node = self.node(branch.anchors[0]);
        let (ty, batch) = (self.graph.ty(node.results()[0]), self.shape(node.operands()[1]).len() - 2);
        let (shape, most) = (ty.shape(), if ty.dtype() == DType::F32 { 64 } else { LEAST_DOT });
        let tiled =
            |length: Dim| (length.ceil_div(&side(&length, LEAST_DOT, most).into()), side(&length, LEAST_DOT, most));
        [
            (elements(&shape[..batch]), 1),
            tiled(elements(&shape[batch..shape.len() - 1])),
            tiled(shape[shape.len() - 1].clone()),
        ]
    }

    /// The matmul of two tiles, which are zero where they do not exist.
    fn dot(a: &str, b: &str, dtype: DType, precision: Precision) -> String {
        match precision {
            _ if dtype != DType::F32 => {
                format!("tl.sum({a}.to(tl.int32)[:, :, None] * {b}.to(tl.int32)[None, :, :], 1)")
            }
            Precision::Exact => format!("tl.dot({a}, {b}, input_precision=\"ieee\")"),
            _ => format!("tl.dot({a}.to(tl.float16), {b}.to(tl.float16))"),
        }
    }

    fn masked(&mut self, value: flowg_ir::Value, index: &[String], rows: &Span, columns: &Span) -> String {
        let (element, mask) = (self.at(value, index), self.both(rows, columns));
        self.val(format!("tl.where({mask}, {element}, 0)"))
    }

    fn matmul(&mut self, branch: &Branch, program: &str) {
        let ([(batches, _), (down, height), (across, width)], node) =
            (self.tiles(branch), self.node(branch.anchors[0]));
        let (ty, left) = (self.graph.ty(node.results()[0]), node.operands()[0]);
        let (shape, last, split) = (ty.shape(), ty.rank() - 1, self.shape(node.operands()[1]).len() - 2);
        let place = self.unflatten(&[batches, down, across], program);
        let ends = [&shape[split..last], &shape[last..], &self.shape(left)[last..]].map(|axes| self.count(axes));
        let rows = self.span(0, &format!("{} * {height}", place[1]), height, &ends[0]);
        let columns = self.span(1, &format!("{} * {width}", place[2]), width, &ends[1]);
        let batch = self.unflatten(&shape[..split], &place[0]);
        let outer = [batch.clone(), self.unflatten(&shape[split..last], &rows.index)].concat();

        let zeros =
            format!("tl.zeros([{height}, {width}], tl.{}32)", if ty.dtype() == DType::F32 { "float" } else { "int" });
        let sums: Vec<_> = branch.anchors.iter().map(|&anchor| (self.node(anchor), self.variable(&zeros))).collect();
        let step = side(&self.shape(left)[last], LEAST_DOT, if ty.dtype() == DType::F32 { 32 } else { LEAST_DOT });
        self.repeat(&ends[2], step, |k, first| {
            let [down, along] = [0, 1].map(|axis| k.span(axis, first, step, &ends[2]));
            let a = k.masked(left, &inserted(&outer, last, &along.index), &rows, &along);
            for (node, sum) in &sums {
                let &Op::MatMul { transpose_b, precision } = node.op() else { unreachable!("the anchors are matmuls") };
                let matrix =
                    if transpose_b { [&columns, &down] } else { [&down, &columns] }.map(|span| span.index.clone());
                let b = k.masked(node.operands()[1], &[&batch[..], &matrix].concat(), &down, &columns);
                k.line(&format!("{sum} += {}", Self::dot(&a, &b, ty.dtype(), precision)));
            }
        });
        for (node, sum) in sums {
            let result = self.narrow(&sum, ty.dtype());
            self.held.insert(node.results()[0], result);
        }
        let mask = self.both(&rows, &columns);
        self.write(branch, shape, &inserted(&outer, last, &columns.index), &mask);
    }

    /// A running softmax over tiles of keys. The rows are tokens of one head or, over a cache, the heads of one token
    /// that share their keys.
    fn attention(&mut self, branch: &Branch, program: &str) -> Dim {
        let (node, plain) = (self.node(branch.anchors[0]), self.task.group.attention.as_ref());
        let (x, shape) = (node.operands(), self.shape(node.results()[0]));
        let (rank, scores) = (shape.len(), plain.map(|plain| self.node(plain.scores)));
        let (owners, row_count) = match plain {
            Some(_) => (shape[..rank - 2].to_vec(), shape[rank - 2].clone()),
            None => (vec![shape[0].clone(), self.shape(x[1])[2].clone()], shape[1].floor_div(&self.shape(x[1])[2])),
        };
        let width = side(&shape[rank - 1], LEAST_DOT, i64::MAX);
        let (height, step) =
            (side(&row_count, LEAST_DOT, (4096 / width).clamp(LEAST_DOT, 64)), (2048 / width).clamp(LEAST_DOT, 64));
        let grid = [&owners[..], &[row_count.ceil_div(&height.into())]].concat();
        let mut owner = self.unflatten(&grid, program);
        let (top, ends) = (owner.pop().unwrap_or_default(), [&row_count, &shape[rank - 1]].map(|dim| self.dim(dim)));
        let rows = self.span(0, &format!("{top} * {height}"), height, &ends[0]);
        let [features_down, features] = [0, 1].map(|axis| self.span(axis, "0", width, &ends[1]));

        // The operands, the index of a row, how many keys there are, and what goes around a key's own index.
        let ([query, keys, values], outer, length, sequence) = match scores {
            Some(scores) => {
                let length = self.dim(&self.shape(x[1])[rank - 2]);
                (
                    [scores.operands()[0], scores.operands()[1], x[1]],
                    inserted(&owner, rank - 2, &rows.index),
                    length,
                    None,
                )
            }
            None => {
                let [sequence, latest] =
                    [0, 1].map(|axis| self.clamped(x[3 + axis], &owner[..1], &self.shape(x[1])[axis])[0].clone());
                let head = self.val(format!("{} * {} + {}", owner[1], ends[0], rows.index));
                (
                    [x[0], x[1], x[2]],
                    vec![owner[0].clone(), head],
                    self.val(format!("tl.max({latest}, 0) + 1")),
                    Some(sequence),
                )
            }
        };
        let entry = |slot: &Span, feature: &Span, by_rows: bool| match &sequence {
            Some(sequence) => [sequence, &slot.index, &owner[1], &feature.index].map(String::clone).to_vec(),
            None => {
                [&owner[..], &if by_rows { [slot, feature] } else { [feature, slot] }.map(|span| span.index.clone())]
                    .concat()
            }
        };
        let precision = |node: &Node| match node.op() {
            Op::MatMul { precision, .. } | Op::CachedAttention(CachedAttention { precision, .. }) => *precision,
            _ => Precision::Exact,
        };
        let q = self.masked(query, &inserted(&outer, rank - 1, &features.index), &rows, &features);
        // No larger than any finite score, yet finite, so that differences of maxima are never NaN.
        let largest = self.variable(&format!("tl.full([{height}, 1], {:e}, tl.float32)", f64::from(f32::MIN)));
        let [total, sums] =
            [1, width].map(|columns| self.variable(&format!("tl.zeros([{height}, {columns}], tl.float32)")));
        self.repeat(&length, step, |k, first| {
            let [slots_down, slots] = [0, 1].map(|axis| k.span(axis, first, step, &length));
            let by_rows = scores.is_none_or(|scores| matches!(scores.op(), Op::MatMul { transpose_b: true, .. }));
            let key = k.masked(keys, &entry(&slots, &features_down, by_rows), &features_down, &slots);
            let products = k.val(Self::dot(&q, &key, DType::F32, precision(scores.unwrap_or(node))));
            let logits = match (plain, node.op()) {
                (None, Op::CachedAttention(CachedAttention { scale, .. })) => {
                    format!("{products} * {}", k.literal(scale.get().into(), DType::F32))
                }
                _ => {
                    let plain = plain.expect("an attention is over a cache, or else plain");
                    k.held.insert(k.node(plain.scores).results()[0], products);
                    k.at(k.node(plain.softmax).operands()[0], &inserted(&outer, rank - 1, &slots.index))
                }
            };
            let logits = k.val(format!("tl.where({}, {logits}, float(\"-inf\"))", slots.exists));
            let peak = k.variable(&format!("tl.maximum({largest}, tl.max({logits}, 1)[:, None])"));
            let (kept, weights) =
                (k.variable(&format!("tl.exp({largest} - {peak})")), k.val(format!("tl.exp({logits} - {peak})")));
            let value = k.masked(values, &entry(&slots_down, &features, true), &slots_down, &features);
            k.line(&format!("{total} = {total} * {kept} + tl.sum({weights}, 1)[:, None]"));
            k.line(&format!("{sums} = {sums} * {kept} + {}", Self::dot(&weights, &value, DType::F32, precision(node))));
            k.line(&format!("{largest} = {peak}"));
        });
        let result = self.variable(&format!("{sums} / tl.where(tl.cast({length}, tl.int32) > 0, {total}, 1.0)"));
        self.held.insert(node.results()[0], result);
        let mask = self.both(&rows, &features);
        self.write(branch, shape, &inserted(&outer, rank - 1, &features.index), &mask);
        elements(&grid)
    }
}
