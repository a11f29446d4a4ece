//! StableHLO, in MLIR's generic syntax, which does not change between its releases.

use flowg_ir::{BinaryOp, Conv, DType, FunctionGraph, Node, Op, Precision, Type, UnaryOp};

use super::text::{Typed, lengths, list, types};
use super::{Mlir, Printer};
use crate::Error;
use crate::legal::{Dialect, literal_bytes};

pub(crate) const STABLEHLO: Mlir = Mlir {
    dialect: Dialect {
        name: "stablehlo",
        symbolic: false,
        has,
        keeps,
        channels_first: false,
        orders_nan: true,
        drops_updates: true,
        rough_powers: false,
        rough_sines: false,
        fails: false,
    },
    suffix: ".stablehlo.mlir",
    unsigned_types: true,
    constant: "stablehlo.constant",
    node: |p, graph, node, x| p.stablehlo(graph, node, x),
};

fn has(op: &Op, dtype: DType) -> bool {
    match op {
        Op::Unary(UnaryOp::Erf) | Op::Scan { .. } => false,
        Op::Reduce { .. } => !matches!(dtype, DType::F16 | DType::BF16),
        _ => op.is_primitive(),
    }
}

fn keeps(op: &Op, operands: &[&Type]) -> bool {
    let is_plain = |x: &&Type| matches!(x.dtype(), DType::F32 | DType::F64) && x.static_elements() > Some(0);
    matches!(op, Op::Conv(conv) if !conv.window.ceil && conv.window.kernel.len() <= 3) && operands.iter().all(is_plain)
}

/// What each axis of an image, of the weights and of the result is.
fn dimension_numbers(conv: &Conv) -> String {
    let spatial = || (0..conv.window.kernel.len()).map(|axis| axis.to_string());
    let mut image: Vec<_> = ["b".into()].into_iter().chain(spatial()).collect();
    image.insert(if conv.channels_last { image.len() } else { 1 }, "f".into());
    let usual: Vec<_> = ["o".into(), "i".into()].into_iter().chain(spatial()).collect();
    let (weights, image) = (list(conv.layout.order(usual.len()).into_iter().map(|axis| &usual[axis])), list(image));
    format!("dimension_numbers = #stablehlo.conv<[{image}]x[{weights}]->[{image}]>")
}

fn array<T: ToString>(name: &str, values: impl IntoIterator<Item = T>) -> String {
    let values = list(values);
    format!("{name} = array<i64{}{values}>", if values.is_empty() { "" } else { ": " })
}

fn unary_name(op: UnaryOp) -> &'static str {
    match op {
        UnaryOp::Neg => "negate",
        UnaryOp::Exp => "exponential",
        UnaryOp::Sin => "sine",
        UnaryOp::Cos => "cosine",
        UnaryOp::Sigmoid => "logistic",
        UnaryOp::Round => "round_nearest_even",
        _ => op.name(),
    }
}

fn binary_name(op: BinaryOp, dtype: DType) -> &'static str {
    match op {
        BinaryOp::Sub => "subtract",
        BinaryOp::Mul => "multiply",
        BinaryOp::Div => "divide",
        BinaryOp::Rem => "remainder",
        BinaryOp::Pow => "power",
        BinaryOp::Min => "minimum",
        BinaryOp::Max => "maximum",
        BinaryOp::Shl => "shift_left",
        BinaryOp::Shr if dtype.is_signed() => "shift_right_arithmetic",
        BinaryOp::Shr => "shift_right_logical",
        _ => op.name(),
    }
}

impl Printer<'_> {
    fn hlo(&mut self, name: &str, x: &[Typed], attributes: &str, ty: &Type) -> Typed {
        let attributes = if attributes.is_empty() { String::new() } else { format!(" {{{attributes}}}") };
        self.text.assign(ty, |result| {
            format!("\"stablehlo.{name}\"({}){attributes} : ({}) -> {}", list(x), types(x), result.text)
        })
    }

    /// An operation with `count` regions, each of which `region` prints up to its terminator.
    fn with_regions(
        &mut self,
        (name, x, attributes): (&str, &[Typed], &str),
        results: &[&Type],
        count: usize,
        mut region: impl FnMut(&mut Self, usize) -> Result<Vec<Typed>, Error>,
    ) -> Result<Vec<Typed>, Error> {
        let results: Vec<_> = results.iter().map(|ty| self.text.value(ty)).collect();
        self.text.open(&results, &format!("\"stablehlo.{name}\"({}) ({{", list(x)));
        for index in 0..count {
            if index > 0 {
                self.text.divide("}, {");
            }
            let values = region(self, index)?;
            self.text.end("stablehlo.return", &values);
        }
        self.text.close(&format!("}}) {{{attributes}}} : ({}) -> ({})", types(x), types(&results)));
        Ok(results)
    }

    /// Starts a region's block.
    fn arguments(&mut self, types: &[&Type]) -> Vec<Typed> {
        let arguments: Vec<_> = types.iter().map(|ty| self.text.value(ty)).collect();
        self.text.label(&arguments);
        arguments
    }

    /// The region that merges two elements; with no operation, the second wins.
    fn merging(&mut self, op: Option<BinaryOp>, dtype: DType) -> Result<Vec<Typed>, Error> {
        let ty = Type::scalar(dtype);
        let x = self.arguments(&[&ty, &ty]);
        Ok(vec![op.map_or_else(|| x[1].clone(), |op| self.hlo(binary_name(op, dtype), &x, "", &ty))])
    }

    fn comparison(&mut self, direction: &str, x: [&Typed; 2]) -> Typed {
        let attribute = format!("comparison_direction = #stablehlo<comparison_direction {direction}>");
        self.hlo("compare", &x.map(Typed::clone), &attribute, &x[0].ty.with_dtype(DType::Bool))
    }

    fn convolution(&mut self, conv: &Conv, x: &[Typed], ty: &Type) -> Result<Typed, Error> {
        let (rank, channels) = (ty.rank() - 2, if conv.channels_last { ty.rank() - 1 } else { 1 });
        let lengths = &x[0].ty.shape()[if conv.channels_last { 1 } else { 2 }..][..rank];
        let slides = conv.window.slides(lengths).map_err(|fault| Error::Unsupported(vec![fault.to_string()]))?;
        let padding = list(slides.iter().map(|slide| format!("[{}, {}]", slide.before, slide.after)));
        let precision = if conv.precision == Precision::Exact { "HIGHEST" } else { "DEFAULT" };
        let attributes = [
            dimension_numbers(conv),
            array("window_strides", slides.iter().map(|slide| slide.stride)),
            array("rhs_dilation", slides.iter().map(|slide| slide.dilation)),
            format!("padding = dense<[{padding}]> : tensor<{rank}x2xi64>"),
            format!("feature_group_count = {} : i64, batch_group_count = 1 : i64", conv.groups),
            format!("precision_config = [#stablehlo<precision {precision}>, #stablehlo<precision {precision}>]"),
        ];
        let sums = self.hlo("convolution", &x[..2], &list(attributes), ty);
        if x.len() == 2 {
            return Ok(sums);
        }
        let bias = self.hlo("broadcast_in_dim", &x[2..], &array("broadcast_dimensions", [channels]), ty);
        Ok(self.hlo("add", &[sums, bias], "", ty))
    }

    fn stablehlo(&mut self, graph: &FunctionGraph, node: &Node, x: &[Typed]) -> Result<Vec<Typed>, Error> {
        let results: Vec<_> = node.results().iter().map(|&result| graph.ty(result)).collect();
        let (ty, dtype) = (results[0], results[0].dtype());
        Ok(vec![match *node.op() {
            Op::Iota { .. } => self.hlo("iota", x, "iota_dimension = 0 : i64", ty),
            Op::Unary(op) => self.hlo(unary_name(op), x, "", ty),
            Op::Binary(op) => self.hlo(binary_name(op, dtype), x, "", ty),
            Op::Compare(op) => self.comparison(&op.name().to_uppercase(), [&x[0], &x[1]]),
            Op::Select => self.hlo("select", x, "", ty),
            Op::Cast(_) => self.hlo("convert", x, "", ty),
            Op::Bitcast(_) => self.hlo("bitcast_convert", x, "", ty),
            Op::Broadcast(_) => self.hlo(
                "broadcast_in_dim",
                x,
                &array("broadcast_dimensions", ty.rank() - x[0].ty.rank()..ty.rank()),
                ty,
            ),
            Op::Conv(ref conv) => self.convolution(conv, x, ty)?,
            Op::Reshape(_) => self.hlo("reshape", x, "", ty),
            Op::Transpose(ref permutation) => self.hlo("transpose", x, &array("permutation", permutation), ty),
            Op::Slice { axis, step: ..0, .. } => self.hlo("reverse", x, &array("dimensions", [axis]), ty),
            Op::Slice { axis, ref start, step, .. } => {
                let (mut starts, mut limits, mut strides) = (vec![0; ty.rank()], lengths(ty), vec![1; ty.rank()]);
                starts[axis] = start.as_const().expect("the legalizer refuses symbols");
                (limits[axis], strides[axis]) = (starts[axis] + (limits[axis] - 1) * step + 1, step);
                let attributes =
                    [array("start_indices", starts), array("limit_indices", limits), array("strides", strides)];
                self.hlo("slice", x, &list(attributes), ty)
            }
            Op::Concat { axis } => self.hlo("concatenate", x, &format!("dimension = {axis} : i64"), ty),
            Op::Gather => {
                let (indices, row) = (x[1].ty.rank(), lengths(&x[0].ty).split_off(1));
                let numbers = format!(
                    "offset_dims = [{}], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = {indices}",
                    list(indices..ty.rank())
                );
                let sizes = array("slice_sizes", [1].into_iter().chain(row));
                self.hlo("gather", x, &format!("dimension_numbers = #stablehlo.gather<{numbers}>, {sizes}"), ty)
            }
            Op::MatMul { transpose_b, precision } => self.dot(x, transpose_b, precision, ty),
            Op::Scatter(combiner) => {
                let numbers = format!(
                    "scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{}], \
                     inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>",
                    list(1..ty.rank())
                );
                let x = [0, 2, 1].map(|index| x[index].clone());
                return self
                    .with_regions(("scatter", &x, &numbers), &results, 1, |p, _| p.merging(combiner.step(), dtype));
            }
            Op::Reduce { op, axis } => {
                let x = [x[0].clone(), self.constant(&Type::scalar(dtype), &literal_bytes(op.identity(dtype), dtype))];
                let operation = ("reduce", &x[..], &*array("dimensions", [axis]));
                return self.with_regions(operation, &results, 1, |p, _| p.merging(Some(op.step()), dtype));
            }
            Op::Sort { axis, descending } => {
                let x = [x[0].clone(), self.hlo("iota", &[], &format!("iota_dimension = {axis} : i64"), results[1])];
                let operation = ("sort", &x[..], &*format!("dimension = {axis} : i64, is_stable = true"));
                return self.with_regions(operation, &results, 1, |p, _| Ok(vec![p.precedes(dtype, descending)]));
            }
            Op::If(ref branches) => {
                return self
                    .with_regions(("if", &x[..1], ""), &results, 2, |p, index| p.nodes(&branches[index], &x[1..]));
            }
            Op::While { ref body, .. } => {
                let (changing, fixed) = x.split_at(1 + results.len());
                let carried: Vec<_> = changing.iter().map(|x| &x.ty).collect();
                let last = self.with_regions(("while", changing, ""), &carried, 2, |p, index| {
                    let now = p.arguments(&carried);
                    if index == 0 { Ok(now[..1].to_vec()) } else { p.nodes(body, &[&now[1..], fixed].concat()) }
                });
                return Ok(last?.split_off(1));
            }
            _ => return Err(Error::no_operation("stablehlo", graph, node)),
        }])
    }

    /// A sort's comparator, in which NaN is the largest value.
    fn precedes(&mut self, dtype: DType, descending: bool) -> Typed {
        let [key, index] = [dtype, DType::I32].map(Type::scalar);
        let x = self.arguments(&[&key, &key, &index, &index]);
        let (a, b) = if descending { (&x[1], &x[0]) } else { (&x[0], &x[1]) };
        let less = self.comparison("LT", [a, b]);
        if !dtype.is_float() {
            return less;
        }
        let (kinds, ty) = ([self.comparison("EQ", [a, a]), self.comparison("NE", [b, b])], less.ty.clone());
        let only_nan = self.hlo("and", &kinds, "", &ty);
        self.hlo("or", &[less, only_nan], "", &ty)
    }

    fn dot(&mut self, x: &[Typed], transpose_b: bool, precision: Precision, ty: &Type) -> Typed {
        let (batch, precision) =
            (x[1].ty.rank() - 2, if precision == Precision::Exact { "HIGHEST" } else { "DEFAULT" });
        let attributes = format!(
            "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [{axes}], rhs_batching_dimensions = [{axes}], \
             lhs_contracting_dimensions = [{}], rhs_contracting_dimensions = [{}]>, \
             precision_config = [#stablehlo<precision {precision}>, #stablehlo<precision {precision}>]",
            ty.rank() - 1,
            batch + usize::from(transpose_b),
            axes = list(0..batch),
        );
        self.hlo("dot_general", x, &attributes, ty)
    }
}
