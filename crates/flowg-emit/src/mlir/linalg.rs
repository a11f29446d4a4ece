//! Linalg on tensors, with MLIR's own `tensor`, `scf`, `arith` and `math` dialects around it.

use flowg_ir::{BinaryOp, DType, Dim, FunctionGraph, Node, Op, ReduceOp, Type, UnaryOp};

use super::text::{Text, Typed, lengths, list, types};
use super::{Mlir, Printer};
use crate::Error;
use crate::legal::Dialect;

pub(crate) const LINALG: Mlir = Mlir {
    dialect: Dialect {
        name: "linalg",
        symbolic: false,
        has,
        keeps: |_, _| false,
        channels_first: false,
        orders_nan: true,
        drops_updates: false,
        rough_powers: true,
        rough_sines: true,
        fails: true,
    },
    suffix: ".linalg.mlir",
    unsigned_types: false,
    constant: "arith.constant",
    node: |p, graph, node, x| p.linalg(graph, node, x),
};

fn has(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Unary(UnaryOp::Sigmoid) | Op::Scan { .. } | Op::Sort { .. } => false,
        Op::Unary(_) | Op::Binary(_) | Op::Reduce { .. } => !matches!(dtype, DType::F16 | DType::BF16),
        _ => op.is_primitive(),
    }
}

/// For each axis of a tensor, the loop that indexes it, or `None` for index 0.
type Map = Vec<Option<usize>>;

fn map(loops: impl IntoIterator<Item = usize>) -> Map {
    loops.into_iter().map(Some).collect()
}

impl Text {
    fn empty(&mut self, ty: &Type) -> Typed {
        self.assign(ty, |result| format!("tensor.empty() : {}", result.text))
    }

    /// What a fold starts from.
    fn filled(&mut self, op: ReduceOp, ty: &Type) -> Typed {
        let (value, empty) = (self.scalar_constant(op.identity(ty.dtype()), ty.dtype()), self.empty(ty));
        self.assign(ty, |result| {
            format!("linalg.fill ins({value} : {}) outs({empty} : {1}) -> {1}", value.text, result.text)
        })
    }

    /// The last operand is the output, and the loops that do not index it are reductions.
    fn generic(
        &mut self,
        loops: usize,
        operands: &[(&Typed, Map)],
        body: impl FnOnce(&mut Self, &[Typed]) -> Typed,
    ) -> Typed {
        let ((output, written), inputs) = operands.split_last().expect("there is an output");
        let index = |index: &Option<usize>| index.map_or("0".into(), |index| format!("d{index}"));
        let all = list(map(0..loops).iter().map(index));
        let maps =
            list(operands.iter().map(|(_, map)| format!("affine_map<({all}) -> ({})>", list(map.iter().map(index)))));
        let kinds =
            list((0..loops).map(|index| if written.contains(&Some(index)) { "\"parallel\"" } else { "\"reduction\"" }));
        let inputs: Vec<_> = inputs.iter().map(|&(input, _)| input.clone()).collect();
        let inputs =
            if inputs.is_empty() { String::new() } else { format!(" ins({} : {})", list(&inputs), types(&inputs)) };
        let result = self.value(&output.ty);
        let attributes = format!("{{indexing_maps = [{maps}], iterator_types = [{kinds}]}}");
        self.open(
            std::slice::from_ref(&result),
            &format!("linalg.generic {attributes}{inputs} outs({output} : {}) {{", output.text),
        );
        let elements: Vec<_> = operands.iter().map(|(operand, _)| self.number(operand.ty.dtype())).collect();
        self.label(&elements);
        let element = body(self, &elements);
        self.end("linalg.yield", &[element]);
        self.close(&format!("}} -> {}", result.text));
        result
    }

    /// A new tensor, each element of which `body` makes from those of the inputs.
    fn pointwise(
        &mut self,
        ty: &Type,
        inputs: &[(&Typed, Map)],
        body: impl FnOnce(&mut Self, &[Typed]) -> Typed,
    ) -> Typed {
        let output = self.empty(ty);
        let operands = [inputs, &[(&output, map(0..ty.rank()))]].concat();
        self.generic(ty.rank(), &operands, |text, elements| body(text, &elements[..inputs.len()]))
    }

    fn indices(&mut self, loops: std::ops::Range<usize>) -> Vec<String> {
        loops.map(|index| self.let_be(&format!("linalg.index {index} : index"))).collect()
    }

    fn index(&mut self, value: i64) -> String {
        self.let_be(&format!("arith.constant {value} : index"))
    }

    /// Through one axis, or through none if there is one element.
    fn reshape(&mut self, x: &Typed, ty: &Type) -> Typed {
        let flat = Type::new(ty.dtype(), Some(ty.elements()).filter(|count| *count != Dim::from(1)));
        let group = |ty: &Type| if flat.rank() == 0 { String::new() } else { format!("[{}]", list(0..ty.rank())) };
        let x = match x.ty == flat {
            true => x.clone(),
            false => self.assign(&flat, |to| {
                format!("tensor.collapse_shape {x} [{}] : {} into {}", group(&x.ty), x.text, to.text)
            }),
        };
        if *ty == flat {
            return x;
        }
        let shape = list(lengths(ty));
        self.assign(ty, |to| {
            format!("tensor.expand_shape {x} [{}] output_shape [{shape}] : {} into {}", group(ty), x.text, to.text)
        })
    }

    /// The part of type `ty` that starts at `start` of `axis`.
    fn slice(&mut self, x: &Typed, ty: &Type, axis: usize, start: &str, step: i64) -> Typed {
        self.assign(ty, |to| {
            format!("tensor.extract_slice {x}{} : {} to {}", window(ty, axis, start, step), x.text, to.text)
        })
    }

    /// One update after another, each a whole row.
    fn scatter(&mut self, merge: Option<BinaryOp>, [target, updates, rows]: [&Typed; 3]) -> Typed {
        let row_ty = Type::new(target.ty.dtype(), [1].into_iter().chain(lengths(&target.ty).split_off(1)));
        let [zero, count, one] = [0, lengths(&rows.ty)[0], 1].map(|value| self.index(value));
        let (result, before, iteration) = (self.value(&target.ty), self.value(&target.ty), self.fresh());
        let head = format!(
            "scf.for {iteration} = {zero} to {count} step {one} iter_args({before} = {target}) -> {} {{",
            target.text
        );
        self.open(std::slice::from_ref(&result), &head);
        let row = self.extract(rows, std::slice::from_ref(&iteration));
        let (row, mut update) = (self.index_of(&row), self.slice(updates, &row_ty, 0, &iteration, 1));
        if let Some(merge) = merge {
            let (old, all) = (self.slice(&before, &row_ty, 0, &row, 1), map(0..row_ty.rank()));
            update = self.pointwise(&row_ty, &[(&old, all.clone()), (&update, all)], |text, x| text.binary(merge, x));
        }
        let place = window(&row_ty, 0, &row, 1);
        let after = self.assign(&target.ty, |to| {
            format!("tensor.insert_slice {update} into {before}{place} : {} into {}", update.text, to.text)
        });
        self.end("scf.yield", &[after]);
        self.close("}");
        result
    }

    fn matmul(&mut self, x: &[Typed], transpose_b: bool, ty: &Type) -> Typed {
        let (columns, inner) = (ty.rank() - 1, ty.rank());
        let left = map((0..columns).chain([inner]));
        let right = map((0..x[1].ty.rank() - 2).chain(if transpose_b { [columns, inner] } else { [inner, columns] }));
        let zeros = self.filled(ReduceOp::Sum, ty);
        self.generic(inner + 1, &[(&x[0], left), (&x[1], right), (&zeros, map(0..inner))], |text, x| {
            let product = text.binary(BinaryOp::Mul, &x[..2]);
            text.binary(BinaryOp::Add, &[x[2].clone(), product])
        })
    }
}

/// The offsets, sizes and strides of a slice along one axis.
fn window(ty: &Type, axis: usize, start: &str, step: i64) -> String {
    let offsets = list((0..ty.rank()).map(|i| if i == axis { start } else { "0" }));
    format!("[{offsets}] [{}] [{}]", list(lengths(ty)), list((0..ty.rank()).map(|i| if i == axis { step } else { 1 })))
}

impl Printer<'_> {
    fn linalg(&mut self, graph: &FunctionGraph, node: &Node, x: &[Typed]) -> Result<Vec<Typed>, Error> {
        let (text, ty) = (&mut self.text, graph.ty(node.results()[0]));
        let (rank, copy) = (ty.rank(), |_: &mut Text, x: &[Typed]| x[0].clone());
        Ok(vec![match *node.op() {
            Op::Iota { .. } => text.pointwise(ty, &[], |text, _| {
                let index = text.indices(0..1);
                text.index_as(&index[0], ty.dtype())
            }),
            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) => {
                let inputs: Vec<_> = x.iter().map(|x| (x, map(0..rank))).collect();
                text.pointwise(ty, &inputs, |text, x| text.elementwise(node.op(), x))
            }
            Op::Broadcast(_) => {
                let axes = x[0].ty.shape().iter().zip(rank - x[0].ty.rank()..);
                text.pointwise(
                    ty,
                    &[(&x[0], axes.map(|(dim, i)| (*dim == ty.shape()[i]).then_some(i)).collect())],
                    copy,
                )
            }
            Op::Reshape(_) => text.reshape(&x[0], ty),
            Op::Transpose(ref permutation) => {
                let inverse = (0..rank).map(|axis| permutation.iter().position(|&from| from == axis)).collect();
                text.pointwise(ty, &[(&x[0], inverse)], copy)
            }
            Op::Slice { axis, step: ..0, .. } => text.pointwise(ty, &[], |text, _| {
                let (mut at, last) = (text.indices(0..rank), text.index(lengths(ty)[axis] - 1));
                at[axis] = text.let_be(&format!("arith.subi {last}, {} : index", at[axis]));
                text.extract(&x[0], &at)
            }),
            Op::Slice { axis, ref start, step, .. } => text.slice(&x[0], ty, axis, &start.to_string(), step),
            Op::Concat { axis } => text.assign(ty, |result| {
                format!("tensor.concat dim({axis}) {} : ({}) -> {}", list(x), types(x), result.text)
            }),
            Op::Gather => text.pointwise(ty, &[(&x[1], map(0..x[1].ty.rank()))], |text, row| {
                let at = [vec![text.index_of(&row[0])], text.indices(x[1].ty.rank()..rank)].concat();
                text.extract(&x[0], &at)
            }),
            Op::Scatter(combiner) => text.scatter(combiner.step(), [&x[0], &x[1], &x[2]]),
            Op::Reduce { op, axis } => {
                let (start, kept) = (text.filled(op, ty), map((0..=rank).filter(|&i| i != axis)));
                text.generic(rank + 1, &[(&x[0], map(0..=rank)), (&start, kept)], |text, x| text.binary(op.step(), x))
            }
            Op::MatMul { transpose_b, .. } => text.matmul(x, transpose_b, ty),
            Op::If(ref branches) => return self.branch(branches, x),
            Op::While { ref body, .. } => return self.repeat(body, x),
            _ => return Err(Error::no_operation("linalg", graph, node)),
        }])
    }

    fn branch(&mut self, [then, otherwise]: &[flowg_ir::Body; 2], x: &[Typed]) -> Result<Vec<Typed>, Error> {
        let results: Vec<_> = then.outputs().iter().map(|(_, output)| self.text.value(then.ty(*output))).collect();
        let condition = self.text.extract(&x[0], &[]);
        self.text.open(&results, &format!("scf.if {condition} -> ({}) {{", types(&results)));
        let values = self.nodes(then, &x[1..])?;
        self.text.end("scf.yield", &values);
        self.text.divide("} else {");
        let values = self.nodes(otherwise, &x[1..])?;
        self.text.end("scf.yield", &values);
        self.text.close("}");
        Ok(results)
    }

    /// A loop that tests at its end, inside a branch. IREE fails on one whose arguments and results differ, as they do
    /// if it carries its condition.
    fn repeat(&mut self, body: &FunctionGraph, x: &[Typed]) -> Result<Vec<Typed>, Error> {
        let (first, fixed) = x[1..].split_at(body.outputs().len() - 1);
        let [now, again, last, results]: [Vec<_>; 4] =
            [(); 4].map(|()| first.iter().map(|x| self.text.value(&x.ty)).collect());
        let (condition, carried) = (self.text.extract(&x[0], &[]), types(first));
        self.text.open(&results, &format!("scf.if {condition} -> ({carried}) {{"));
        let start = list(now.iter().zip(first).map(|(argument, value)| format!("{argument} = {value}")));
        self.text.open(&last, &format!("scf.while ({start}) : ({carried}) -> ({carried}) {{"));
        let next = self.nodes(body, &[&now, fixed].concat())?;
        let condition = self.text.extract(&next[0], &[]);
        self.text.end(&format!("scf.condition({condition})"), &next[1..]);
        self.text.divide("} do {");
        self.text.label(&again);
        self.text.end("scf.yield", &again);
        self.text.close("}");
        self.text.end("scf.yield", &last);
        self.text.divide("} else {");
        self.text.end("scf.yield", first);
        self.text.close("}");
        Ok(results)
    }
}
