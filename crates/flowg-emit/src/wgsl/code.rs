//! A kernel as WGSL: one line for each of its statements. No text of the model's appears in it.

use std::collections::BTreeSet;

use flowg_compile::kernel::{Access, Atomic, Binary, Builtin, Elem, Expr, Id, Kernel, Memory, Scope, Stmt, Ty, Unary};
use flowg_compile::{HalfConversion, KernelInfo};

use super::bindings::PART_BYTES;

pub(super) const PACKING_THREADS: u32 = 64;

const NOT_FOR_THIS_TARGET: &str = "the target has no matrix tiles or 64-bit types";

/// What a browser asks of a kernel with shuffles. Their threads are in step within a subgroup, which it cannot prove.
pub(super) const SUBGROUPS: &str = "enable subgroups;\ndiagnostic(off, subgroup_uniformity);\n";
pub(super) const HALVES: &str = "enable f16;\n";
pub(super) const DOT_PRODUCTS: &str = "requires packed_4x8_integer_dot_product;\n";

/// What stands in for operations that WGSL leaves undefined or inexact. Blank lines separate them, and none calls another.
const FUNCTIONS: &str = include_str!("functions.wgsl");

/// Where a kernel finds a buffer argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Unused,
    /// In this many bindings.
    Bound {
        first: usize,
        parts: usize,
    },
    /// In the last storage binding, from the word that this scalar gives.
    Packed {
        start: usize,
    },
}

/// How a kernel's code uses its arguments. A binding has one type, and one that is never used is not in the layout.
pub(super) struct Usage {
    /// For each buffer, the fewest words that an access takes; 0 if there is none.
    words: Vec<u32>,
    atomic: Vec<bool>,
    atomic_arrays: BTreeSet<usize>,
    pub(super) takes_scalars: bool,
}

impl Usage {
    pub(super) fn of(kernel: &Kernel) -> Self {
        let count = kernel.buffers.len();
        let mut usage = Self {
            words: vec![0; count],
            atomic: vec![false; count],
            atomic_arrays: BTreeSet::new(),
            takes_scalars: false,
        };
        usage.add(kernel, &kernel.body);
        usage
    }

    pub(super) fn is_used(&self, buffer: usize) -> bool {
        self.words[buffer] > 0
    }

    fn add(&mut self, kernel: &Kernel, block: &[Stmt]) {
        for stmt in block {
            match *stmt {
                Stmt::Let(_, Expr::Argument(_)) => self.takes_scalars = true,
                Stmt::Let(_, Expr::SharedAtomic(_, array, ..)) => _ = self.atomic_arrays.insert(array),
                Stmt::Let(_, Expr::Atomic(_, buffer, ..)) => (self.words[buffer], self.atomic[buffer]) = (1, true),
                Stmt::Let(value, Expr::Load(Memory::Buffer(buffer), _))
                | Stmt::Store(Memory::Buffer(buffer), _, value) => {
                    let words = kernel.types[value.0 as usize].lanes();
                    self.words[buffer] = if self.is_used(buffer) { self.words[buffer].min(words) } else { words };
                }
                Stmt::If(_, ref body) => self.add(kernel, body),
                Stmt::While { ref head, ref body, .. } => {
                    [head, body].into_iter().for_each(|block| self.add(kernel, block))
                }
                _ => {}
            }
        }
    }
}

fn spelled(ty: Ty) -> String {
    let elem = match ty.elem() {
        Elem::Bool => "bool",
        Elem::U32 => "u32",
        Elem::I32 => "i32",
        Elem::F32 => "f32",
        Elem::F16 => "f16",
        Elem::F64 | Elem::Long => unreachable!("{NOT_FOR_THIS_TARGET}"),
    };
    if ty.lanes() == 1 { elem.into() } else { format!("vec{}<{elem}>", ty.lanes()) }
}

fn words(count: u32) -> Ty {
    Ty::Vector(Elem::U32, count)
}

fn v(id: Id) -> String {
    format!("v{}", id.0)
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

fn scalar(number: usize) -> String {
    format!("scalars[{}].{}", number / 4, ["x", "y", "z", "w"][number % 4])
}

fn storage(binding: usize, access: Access, element: &str) -> String {
    let access = if access.is_read_only() { "read" } else { "read_write" };
    format!("@group(0) @binding({binding}) var<storage, {access}> b{binding}: array<{element}>;\n")
}

fn uniform(binding: usize, scalars: usize) -> String {
    format!("@group(0) @binding({binding}) var<uniform> scalars: array<vec4<u32>, {}>;\n", scalars.div_ceil(4))
}

/// Copies `count` buffers into one. Its scalars are the number of threads, each buffer's start, and the end.
pub(super) fn packing(count: usize) -> String {
    let copy = |source: usize| {
        let (start, end) = (scalar(source + 1), scalar(source + 2));
        format!(
            "  for (var i = id.x; i < {end} - {start}; i += {}) {{ b{count}[{start} + i] = b{source}[i]; }}\n",
            scalar(0)
        )
    };
    let sources: String = (0..count).map(|binding| storage(binding, Access::Read, "u32")).collect();
    format!(
        "{sources}{}{}\n@compute @workgroup_size({PACKING_THREADS})\nfn main(@builtin(global_invocation_id) id: vec3<u32>) {{\n{}}}\n",
        storage(count, Access::Write, "u32"),
        uniform(count + 1, count + 2),
        (0..count).map(copy).collect::<String>(),
    )
}

struct Printer<'a> {
    kernel: &'a Kernel,
    usage: &'a Usage,
    sources: &'a [Source],
    /// The binding of the packed operands.
    pack: usize,
    halves: HalfConversion,
    /// How the [`FUNCTIONS`] that it calls start, and the functions that are written for this kernel.
    called: BTreeSet<String>,
    functions: BTreeSet<String>,
    body: String,
    depth: usize,
}

/// The lines that ask for the optional features that a kernel uses.
fn directives(kernel: &Kernel) -> String {
    let defines = |is_such: &dyn Fn(Ty, &Expr) -> bool| {
        kernel.any(|stmt| matches!(stmt, Stmt::Let(id, expr) if is_such(kernel.types[id.0 as usize], expr)))
    };
    let directives = [
        (SUBGROUPS, defines(&|_, expr| matches!(expr, Expr::ShuffleXor(..)))),
        (HALVES, defines(&|ty, _| ty.elem() == Elem::F16)),
        (DOT_PRODUCTS, defines(&|_, expr| matches!(expr, Expr::Binary(Binary::DotBytes, ..)))),
    ];
    directives.into_iter().filter_map(|(lines, is_used)| is_used.then_some(lines)).collect()
}

pub(super) fn print(
    kernel: &Kernel,
    usage: &Usage,
    sources: &[Source],
    info: &KernelInfo,
    halves: HalfConversion,
) -> String {
    let (mut text, pack) = (directives(kernel), info.buffers.saturating_sub(1));
    for (buffer, source) in sources.iter().enumerate() {
        let &Source::Bound { first, parts } = source else { continue };
        let element = if usage.atomic[buffer] { "atomic<u32>".into() } else { spelled(words(usage.words[buffer])) };
        text.extend((first..first + parts).map(|binding| storage(binding, kernel.buffers[buffer], &element)));
    }
    text.extend(
        sources
            .iter()
            .any(|source| matches!(source, Source::Packed { .. }))
            .then(|| storage(pack, Access::Read, "u32")),
    );
    text.extend((info.scalars > 0).then(|| uniform(info.buffers, info.scalars)));
    for (number, &(ty, len)) in kernel.shared.iter().enumerate() {
        let element = if usage.atomic_arrays.contains(&number) { "atomic<u32>".into() } else { spelled(ty) };
        text += &format!("var<workgroup> shared{number}: array<{element}, {len}>;\n");
    }
    for (number, table) in kernel.tables.iter().enumerate() {
        let bits = list(table.iter().map(|bits| format!("{bits:#x}u")));
        text += &format!("var<private> table{number} = array<u32, {}>({bits});\n", table.len());
    }

    let (called, functions, body) = Default::default();
    let mut p = Printer { kernel, usage, sources, pack, halves, called, functions, body, depth: 1 };
    kernel.variables.iter().enumerate().for_each(|(number, &ty)| p.line(&format!("var x{number}: {};", spelled(ty))));
    kernel.body.iter().for_each(|stmt| p.statement(stmt));
    let called =
        FUNCTIONS.trim_end().split("\n\n").filter(|function| p.called.iter().any(|start| function.contains(start)));
    text.extend(called.chain(p.functions.iter().map(String::as_str)).map(|function| format!("\n{function}\n")));
    let inputs = "@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) group: vec3<u32>";
    format!("{text}\n@compute @workgroup_size({})\nfn main({inputs}) {{\n{}}}\n", kernel.threads, p.body)
}

impl Printer<'_> {
    fn ty(&self, id: Id) -> Ty {
        self.kernel.types[id.0 as usize]
    }

    fn line(&mut self, text: &str) {
        self.body.extend(std::iter::repeat_n("  ", self.depth).chain([text, "\n"]));
    }

    fn block(&mut self, block: &[Stmt]) {
        self.depth += 1;
        block.iter().for_each(|stmt| self.statement(stmt));
        self.depth -= 1;
    }

    fn statement(&mut self, stmt: &Stmt) {
        match *stmt {
            Stmt::Let(id, ref expr) => {
                let value = self.expression(self.ty(id), expr);
                self.line(&format!("let {} = {value};", v(id)));
            }
            Stmt::Set(variable, value) => self.line(&format!("x{variable} = {};", v(value))),
            Stmt::Store(Memory::Buffer(buffer), index, value) => self.store(buffer, index, value),
            Stmt::Store(Memory::Shared(array), index, value) if self.usage.atomic_arrays.contains(&array) => {
                self.line(&format!("atomicStore(&shared{array}[{}], {});", v(index), v(value)))
            }
            Stmt::Store(Memory::Shared(array), index, value) => {
                self.line(&format!("shared{array}[{}] = {};", v(index), v(value)))
            }
            Stmt::If(condition, ref body) => {
                self.line(&format!("if {} {{", v(condition)));
                self.block(body);
                self.line("}");
            }
            Stmt::While { ref head, condition, ref body } => {
                self.line("loop {");
                self.block(head);
                self.line(&format!("  if !{} {{ break; }}", v(condition)));
                self.block(body);
                self.line("}");
            }
            // On this target, the threads that share a buffer are those of one workgroup.
            Stmt::Barrier(Scope::Device) => self.line("storageBarrier(); workgroupBarrier();"),
            Stmt::Barrier(_) => self.line("workgroupBarrier();"),
            Stmt::Store(Memory::Table(_), ..)
            | Stmt::StoreTile(..)
            | Stmt::StartMatMul(_)
            | Stmt::AwaitMatMuls(_)
            | Stmt::StartCopy(_)
            | Stmt::AwaitCopies(_) => {
                unreachable!("{NOT_FOR_THIS_TARGET}")
            }
        }
    }

    /// The indices of the binding's elements that make up an access of `lanes` words.
    fn elements(&self, buffer: usize, index: Id, lanes: u32) -> Vec<String> {
        let count =
            if let Source::Packed { .. } = self.sources[buffer] { lanes } else { lanes / self.usage.words[buffer] };
        (0..count).map(|i| if count == 1 { v(index) } else { format!("{} * {count}u + {i}u", v(index)) }).collect()
    }

    /// The one binding of a buffer that is written.
    fn binding(&self, buffer: usize) -> String {
        let Source::Bound { first, parts: 1 } = self.sources[buffer] else {
            unreachable!("only what is read is moved")
        };
        format!("b{first}")
    }

    fn store(&mut self, buffer: usize, index: Id, value: Id) {
        let (lanes, width, binding) = (self.ty(value).lanes(), self.usage.words[buffer], self.binding(buffer));
        let bits = reinterpreted(&v(value), self.ty(value), words(lanes));
        for (at, lane) in self.elements(buffer, index, lanes).iter().zip((0..).step_by(width as usize)) {
            let part =
                if width == lanes { bits.clone() } else { format!("{bits}.{}", &"xyzw"[lane..][..width as usize]) };
            self.line(&match self.usage.atomic[buffer] {
                true => format!("atomicStore(&{binding}[{at}], {part});"),
                false => format!("{binding}[{at}] = {part};"),
            });
        }
    }

    fn load(&mut self, buffer: usize, index: Id, ty: Ty) -> String {
        let (elements, width) = (self.elements(buffer, index, ty.lanes()), self.usage.words[buffer]);
        let read = |at: &String| match self.sources[buffer] {
            Source::Packed { start } => format!("b{}[{} + {at}]", self.pack, scalar(start)),
            Source::Bound { first, parts: parts @ 2.. } => {
                let each = PART_BYTES / u64::from(4 * width);
                let part =
                    |part: usize| format!("  if i / {each}u == {part}u {{ return b{}[i % {each}u]; }}\n", first + part);
                let later: String = (1..parts).map(part).collect();
                self.functions.insert(format!(
                    "fn load{first}(i: u32) -> {} {{\n{later}  return b{first}[i];\n}}",
                    spelled(words(width))
                ));
                format!("load{first}({at})")
            }
            _ if self.usage.atomic[buffer] => format!("atomicLoad(&{}[{at}])", self.binding(buffer)),
            _ => format!("{}[{at}]", self.binding(buffer)),
        };
        let (parts, whole) = (list(elements.iter().map(read)), words(ty.lanes()));
        reinterpreted(&if elements.len() == 1 { parts } else { format!("{}({parts})", spelled(whole)) }, whole, ty)
    }

    /// A call of one of [`FUNCTIONS`].
    fn call(&mut self, name: &str, arguments: &str) -> String {
        self.called.insert(format!("fn {name}("));
        format!("{name}({arguments})")
    }

    fn constant(&mut self, ty: Ty, bits: u32) -> String {
        let value = match ty.elem() {
            Elem::Bool => (bits != 0).to_string(),
            Elem::U32 => format!("{bits}u"),
            Elem::I32 => format!("i32({})", bits as i32),
            Elem::F16 => format!("{:e}h", half::f16::from_bits(bits as u16).to_f64()),
            _ if bits == 0 || f32::from_bits(bits).is_normal() => format!("{:e}f", f64::from(f32::from_bits(bits))),
            _ => self.call("from_bits", &format!("{bits:#x}u")),
        };
        if ty.lanes() == 1 { value } else { format!("{}({value})", spelled(ty)) }
    }

    fn expression(&mut self, ty: Ty, expr: &Expr) -> String {
        match *expr {
            Expr::Constant(bits) => self.constant(ty, bits),
            Expr::Builtin(Builtin::Thread | Builtin::Subgroup) => "thread".into(),
            Expr::Builtin(Builtin::Lane) | Expr::Clock => "0u".into(),
            Expr::Builtin(Builtin::Group(axis)) => format!("group[{axis}]"),
            Expr::Argument(number) => scalar(number),
            Expr::Unary(op, a) => self.unary(op, ty, a),
            Expr::Binary(op, a, b) => binary(op, self.ty(a), &v(a), &v(b)),
            Expr::MulAdd(a, b, c) => format!("fma({})", list([a, b, c].map(v))),
            Expr::Select(condition, a, b) => format!("select({})", list([b, a, condition].map(v))),
            Expr::Compose(ref parts) => format!("{}({})", spelled(ty), list(parts.iter().copied().map(v))),
            Expr::Extract(a, lane) => format!("{}[{lane}]", v(a)),
            Expr::Get(variable) => format!("x{variable}"),
            Expr::Load(Memory::Buffer(buffer), index) => self.load(buffer, index, ty),
            Expr::Load(Memory::Shared(array), index) if self.usage.atomic_arrays.contains(&array) => {
                format!("atomicLoad(&shared{array}[{}])", v(index))
            }
            Expr::Load(Memory::Shared(array), index) => format!("shared{array}[{}]", v(index)),
            Expr::Load(Memory::Table(table), index) => format!("bitcast<f32>(table{table}[{}])", v(index)),
            Expr::Atomic(op, buffer, index, value) => self.atomic(op, &self.binding(buffer), index, value),
            Expr::SharedAtomic(op, array, index, value) => self.atomic(op, &format!("shared{array}"), index, value),
            Expr::ShuffleXor(a, mask) => format!("subgroupShuffleXor({}, {mask}u)", v(a)),
            Expr::LoadTile(_) => unreachable!("{NOT_FOR_THIS_TARGET}"),
        }
    }

    fn atomic(&mut self, op: Atomic, array: &str, index: Id, value: Id) -> String {
        let Atomic::ReplaceIf(expected) = op else { return format!("atomicAdd(&{array}[{}], {})", v(index), v(value)) };
        // WGSL's exchange may fail although the word is the expected one.
        self.functions.insert(format!(
            "fn replace_{array}(i: u32, expected: u32, value: u32) -> u32 {{\n  var found = expected;\n  loop {{\n    \
             let attempt = atomicCompareExchangeWeak(&{array}[i], expected, value);\n    found = attempt.old_value;\n    \
             if attempt.exchanged || found != expected {{ break; }}\n  }}\n  return found;\n}}"
        ));
        format!("replace_{array}({})", list([index, expected, value].map(v)))
    }

    fn unary(&mut self, op: Unary, ty: Ty, operand: Id) -> String {
        let (from, a) = (self.ty(operand), v(operand));
        let function = match op {
            Unary::Neg if ty.elem() == Elem::U32 => return format!("0u - {a}"),
            Unary::Neg => "-",
            Unary::Not if ty.elem() == Elem::Bool => "!",
            Unary::Not => "~",
            Unary::IsNan => return self.call("is_nan", &a),
            Unary::Exp => return self.call("exp_of", &a),
            Unary::Exp2 => return self.call("exp2_of", &a),
            Unary::Log => return self.call("log_of", &a),
            Unary::Convert => &spelled(ty),
            Unary::Bitcast => return reinterpreted(&a, from, ty),
            Unary::PackHalves if self.halves == HalfConversion::Packing => "pack2x16float",
            Unary::UnpackHalves if self.halves == HalfConversion::Packing => "unpack2x16float",
            Unary::PackHalves => {
                let [low, high] = ["x", "y"].map(|lane| self.call("half_bits", &format!("{a}.{lane}")));
                return format!("{low} | ({high} << 16u)");
            }
            Unary::UnpackHalves => return self.call("floats_of", &a),
            Unary::CountOnes => "countOneBits",
            Unary::Rsqrt => "inverseSqrt",
            Unary::RoundEven => "round",
            Unary::Abs => "abs",
            Unary::Sqrt => "sqrt",
            Unary::Tanh => "tanh",
            Unary::Floor => "floor",
            Unary::Ceil => "ceil",
            Unary::Trunc => "trunc",
        };
        format!("{function}({a})")
    }
}

fn reinterpreted(value: &str, from: Ty, to: Ty) -> String {
    if from == to { value.into() } else { format!("bitcast<{}>({value})", spelled(to)) }
}

fn binary(op: Binary, ty: Ty, a: &str, b: &str) -> String {
    let symbol = match op {
        Binary::Pow => return format!("pow({a}, {b})"),
        Binary::DotBytes => return format!("dot4I8Packed({a}, {b})"),
        Binary::Min => return format!("min({a}, {b})"),
        Binary::Max => return format!("max({a}, {b})"),
        Binary::Shl => return format!("{a} << {}", reinterpreted(b, ty, words(ty.lanes()))),
        Binary::Shr => return format!("{a} >> {}", reinterpreted(b, ty, words(ty.lanes()))),
        // Some compilers take `!=` for the comparison that no NaN satisfies.
        Binary::Ne if ty.elem() == Elem::F32 => return format!("!({a} == {b})"),
        Binary::Xor if ty.elem() == Elem::Bool => "!=",
        Binary::Add => "+",
        Binary::Sub => "-",
        Binary::Mul => "*",
        Binary::Div => "/",
        Binary::Rem => "%",
        Binary::And => "&",
        Binary::Or => "|",
        Binary::Xor => "^",
        Binary::Eq => "==",
        Binary::Ne => "!=",
        Binary::Lt => "<",
        Binary::Le => "<=",
        Binary::PickBytes => unreachable!("{NOT_FOR_THIS_TARGET}"),
    };
    format!("{a} {symbol} {b}")
}
