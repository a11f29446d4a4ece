//! Any value's elements at given indices, read or computed in place, and the writing of a group's results.

use flowg_compile::schedule::{Branch, Sink};
use flowg_ir::{BinaryOp, Codec, Constant, DType, Dim, Field, FieldKind, Node, Op, Piece, Value};

use super::kernel::{Kernel, Pointer};
use super::scalar::{register, stored};
use crate::Error;

fn with(index: &[String], axis: usize, i: String) -> Vec<String> {
    [&index[..axis], &[i], &index[axis + 1..]].concat()
}

impl Kernel<'_> {
    pub(super) fn at(&mut self, value: Value, index: &[String]) -> String {
        if let Some(tile) = self.held.get(&value) {
            return tile.clone();
        }
        self.once(format!("{value:?} at {index:?}"), |k| match k.graph.producer(value) {
            Some(node) if !k.task.reads.contains(&value) => k.compute(node, index),
            _ => k.read(value, index),
        })
    }

    fn buffer(&mut self, value: Value, element: &str) -> String {
        self.pointer(Pointer::Buffer(self.block.buffers[value.index()].expect("the value is stored")), element)
    }

    fn load(&mut self, pointer: &str, offset: &str, length: &str) -> String {
        let offset = self.tile(offset);
        self.val(format!("tl.load({pointer} + {offset}, mask=({offset} >= 0) & ({offset} < {length}), other=0)"))
    }

    fn read(&mut self, value: Value, index: &[String]) -> String {
        let (shape, dtype) = (self.shape(value), self.graph.ty(value).dtype());
        let (flat, count) = (self.flatten(shape, index), self.count(shape));
        if let Some(Op::Constant(id)) = self.graph.producer(value).map(Node::op)
            && let Some(codec) = self.module.constant(*id).codec()
        {
            return self.decoded(value, self.module.constant(*id), codec, &flat);
        }
        let pointer = self.buffer(value, &stored(dtype));
        let element = self.load(&pointer, &flat, &count);
        self.decode(&element, dtype)
    }

    fn decoded(&mut self, value: Value, constant: &Constant, codec: &Codec, flat: &str) -> String {
        let (pointer, length) = (self.buffer(value, "uint8"), self.count(&[constant.data().len().into()]));
        let start = self.val(format!("{flat} // {} * {}", codec.block(), codec.bytes()));
        let within = self.val(format!("{flat} % {}", codec.block()));
        let mut field = |field: &Field| {
            let number = if field.count() == 1 {
                "0".into()
            } else {
                self.val(format!("{within} // {}", codec.block() / field.count()))
            };
            let block = [&pointer, &length, &start].map(String::as_str);
            let FieldKind::Codebook(book) = field.kind() else {
                let bits = self.bits(block, field, &number);
                return self.number(field, &bits);
            };
            let position = match book.order() {
                [] => number,
                order => self.look_up(order.iter().flat_map(|at| at.to_le_bytes()).collect(), "int32", &number),
            };
            let index = self.val(format!("{position} // {}", book.length()));
            let bits = self.bits(block, field, &index);
            let place = self.val(format!("{bits}.to(tl.int32) * {0} + {position} % {0}", book.length()));
            self.look_up(book.values().iter().flat_map(|x| x.to_le_bytes()).collect(), "float32", &place)
        };
        let scaled: Vec<_> = [codec.code()].into_iter().chain(codec.scale()).map(&mut field).collect();
        let offset: Vec<_> = codec.offset().iter().map(field).collect();
        let scale = if scaled.len() > 1 { format!(" * ({})", scaled[1..].join(" * ")) } else { String::new() };
        let sign = if offset.is_empty() {
            ""
        } else if codec.offset_sign() < 0.0 {
            " - "
        } else {
            " + "
        };
        self.val(format!("{}{scale}{sign}{}", scaled[0], offset.join(" * ")))
    }

    /// The bits at one of a field's indices.
    fn bits(&mut self, block: [&str; 3], field: &Field, index: &str) -> String {
        let (mut parts, mut low) = (Vec::new(), 0);
        for piece in field.pieces() {
            parts.push(format!("({} << {low})", self.piece(block, piece, index)));
            low += piece.width();
        }
        self.val(parts.join(" | "))
    }

    fn look_up(&mut self, table: Vec<u8>, element: &str, index: &str) -> String {
        let length = (table.len() / 4).to_string();
        let pointer = self.pointer(Pointer::Table(table), element);
        self.load(&pointer, index, &length)
    }

    /// The bits of one of a piece's values, as a u32, in the block that begins at byte `start`.
    fn piece(&mut self, [pointer, length, start]: [&str; 3], piece: &Piece, number: &str) -> String {
        let (at, width) = (piece.at(), piece.width());
        let bit = match at.iter().zip(0..).all(|(&bit, i)| bit == at[0] + i * width) {
            true => self.tile(&format!("{number} * {width} + {}", at[0])),
            false => self.look_up(at.iter().flat_map(|bit| bit.to_le_bytes()).collect(), "int32", number),
        };
        let span = at.iter().map(|bit| (bit % 8 + width).div_ceil(8)).max().unwrap_or(1);
        let wide = if span > 4 { "tl.uint64" } else { "tl.uint32" };
        let byte = |i| {
            format!("({}.to({wide}) << {})", self.load(pointer, &format!("{start} + {bit} // 8 + {i}"), length), 8 * i)
        };
        let bytes = (0..span).map(byte).collect::<Vec<_>>().join(" | ");
        self.val(format!("((({bytes}) >> ({bit} % 8).to({wide})) & {:#x}).to(tl.uint32)", u32::MAX >> (32 - width)))
    }

    fn number(&mut self, field: &Field, bits: &str) -> String {
        let unused = 32 - field.width();
        let expression = match field.kind() {
            FieldKind::Table(values) => {
                return self.look_up(values.iter().flat_map(|x| x.to_le_bytes()).collect(), "float32", bits);
            }
            FieldKind::Unsigned { zero: zero @ 0.. } if unused > 0 => format!("{bits}.to(tl.int32) - {zero}"),
            FieldKind::Unsigned { zero } => format!("{bits}.to(tl.int64) - {zero}"),
            FieldKind::Signed => format!("({bits} << {unused}).to(tl.int32) >> {unused}"),
            FieldKind::F16 => format!("{bits}.to(tl.uint16).to(tl.float16, bitcast=True)"),
            _ => format!("({bits} << {unused}).to(tl.float32, bitcast=True)"),
        };
        self.val(format!("({expression}).to(tl.float32)"))
    }

    /// An index operand's elements as i32, clamped into an axis, and whether they were inside it.
    pub(super) fn clamped(&mut self, operand: Value, index: &[String], length: &Dim) -> [String; 2] {
        let (i, length) = (self.at(operand, index), self.dim(length));
        let i = match self.graph.ty(operand).dtype() {
            DType::U64 => self.val(format!("tl.minimum({i}, 0x7FFFFFFF).to(tl.int32)")),
            DType::U32 | DType::I64 => self.val(format!("{i}.to(tl.int64)")),
            _ => self.val(format!("{i}.to(tl.int32)")),
        };
        let clamped = self.val(format!("tl.maximum(tl.minimum({i}, {length} - 1), 0).to(tl.int32)"));
        [clamped, format!("({i} >= 0) & ({i} < {length})")]
    }

    fn compute(&mut self, node: &Node, index: &[String]) -> String {
        let (x, ty) = (node.operands(), self.graph.ty(node.results()[0]));
        let (shape, dtype) = (ty.shape(), ty.dtype());
        let moved = match *node.op() {
            Op::Literal(value, _) => return self.literal(value, dtype),
            Op::DimValue(ref dim, _) => {
                let size = self.dim(dim);
                let size = self.tile(&size);
                return self.narrow(&size, dtype);
            }
            Op::Iota { axis, .. } => {
                let position = self.tile(&index[axis]);
                return self.narrow(&position, dtype);
            }
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) => {
                let tiles: Vec<_> = x.iter().map(|&operand| self.at(operand, index)).collect();
                return self.elementwise(node.op(), &tiles, self.graph.ty(x[0]).dtype(), dtype);
            }
            Op::Concat { axis } => return self.concat(x, axis, index),
            Op::Pad { axis, ref before, .. } => {
                let (before, length, fill) = (self.dim(before), self.dim(&self.shape(x[0])[axis]), self.at(x[1], &[]));
                let i = self.tile(&format!("{} - {before}", index[axis]));
                let inner = self.at(x[0], &with(index, axis, i.clone()));
                return self.val(format!("tl.where(({i} >= 0) & ({i} < {length}), {inner}, {fill})"));
            }
            // One that is short enough to be written out.
            Op::Reduce { op, axis } => {
                let start = self.literal(op.identity(dtype), dtype);
                let total = (0..self.shape(x[0])[axis].as_const().unwrap_or(0)).fold(start, |total, i| {
                    let element = self.at(x[0], &[&index[..axis], &[i.to_string()], &index[axis..]].concat());
                    self.val(Self::binary(op.step(), &total, &element, dtype))
                });
                return self.narrow(&total, dtype);
            }
            Op::Broadcast(_) => {
                let axes = self.shape(x[0]).iter().zip(&index[index.len() - self.shape(x[0]).len()..]);
                axes.map(|(dim, i)| if dim.as_const() == Some(1) { "0".into() } else { i.clone() }).collect()
            }
            Op::Reshape(_) => self.reshape(shape, index, self.shape(x[0])),
            Op::Transpose(ref order) => {
                let mut moved = index.to_vec();
                order.iter().zip(index).for_each(|(&from, i)| moved[from] = i.clone());
                moved
            }
            Op::Slice { axis, ref start, step, .. } => {
                let (start, step) = (self.dim(start), step.clamp(-(i32::MAX as i64), i32::MAX.into()));
                with(index, axis, self.val(format!("{start} + {} * {step}", index[axis])))
            }
            Op::Gather => {
                let (outer, inner) = index.split_at(self.shape(x[1]).len());
                let rows = x[1..]
                    .iter()
                    .zip(self.shape(x[0]))
                    .map(|(&operand, length)| self.clamped(operand, outer, length)[0].clone());
                rows.chain(inner.iter().cloned()).collect()
            }
            _ => {
                self.refusal = Some(Error::no_operation("triton", self.graph, node));
                return "None".into();
            }
        };
        self.at(x[0], &moved)
    }

    fn concat(&mut self, parts: &[Value], axis: usize, index: &[String]) -> String {
        let (mut result, mut start) = (self.at(parts[0], index), self.shape(parts[0])[axis].clone());
        for &part in &parts[1..] {
            let offset = self.dim(&start);
            let i = self.tile(&format!("{} - {offset}", index[axis]));
            let element = self.at(part, &with(index, axis, i.clone()));
            result = self.val(format!("tl.where({i} >= 0, {element}, {result})"));
            start = start + &self.shape(part)[axis];
        }
        result
    }

    /// Writes a branch's result where `mask` holds. `index` is into `shape`, which has as many elements as the result.
    pub(super) fn write(&mut self, branch: &Branch, shape: &[Dim], index: &[String], mask: &str) {
        let (source, destination) = (branch.sink.source(self.graph), branch.sink.destination(self.graph));
        let (mut index, dtype) = (self.reshape(shape, index, self.shape(source)), self.graph.ty(destination).dtype());
        let (mut element, mut mask) = (self.at(source, &index), mask.to_owned());
        let mut merge = None;
        if let Sink::Scatter(node, combiner) = branch.sink {
            let indices = &self.graph.nodes()[node].operands()[2..];
            let inner = index.split_off(self.shape(indices[0]).len());
            let places: Vec<_> = indices
                .iter()
                .zip(self.shape(destination))
                .map(|(&operand, length)| self.clamped(operand, &index, length))
                .collect();
            mask = self.val(places.iter().fold(mask, |mask, [_, inside]| format!("{mask} & {inside}")));
            (index, merge) = (places.into_iter().map(|[row, _]| row).chain(inner).collect(), combiner.step());
        }
        self.count(self.shape(destination));
        let (pointer, flat) = (self.buffer(destination, &stored(dtype)), self.flatten(self.shape(destination), &index));
        // The mask gives the address the shape of the whole tile.
        let address = self.val(format!("{pointer} + tl.where({mask}, {flat}, 0)"));
        if merge == Some(BinaryOp::Add) && adds_atomically(dtype) {
            return self.line(&format!("tl.atomic_add({address}, {element}, mask={mask}, sem=\"relaxed\")"));
        } else if let Some(op) = merge {
            let old = self.variable(&format!("tl.load({address}, mask={mask}, other=0)"));
            let old = self.decode(&old, dtype);
            element = self.val(format!("tl.cast({}, {})", Self::binary(op, &old, &element, dtype), register(dtype)));
        }
        let element = self.encode(&element, dtype);
        self.line(&format!("tl.store({address}, {element}, mask={mask})"));
    }
}

/// Any other merging scatter must be given its updates one after another.
pub(super) fn adds_atomically(dtype: DType) -> bool {
    dtype.bytes() >= 4
}
