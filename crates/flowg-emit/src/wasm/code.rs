//! A kernel in WebAssembly's text form. The threads of a workgroup run one after another, each to its end.
//!
//! A vector of any length is a `v128`. A truth value is 0 or 1, and in a vector all zeros or all ones.

use std::collections::BTreeMap;

use flowg_compile::kernel::{Atomic, Binary, Builtin, Elem, Expr, Id, Kernel, Memory, Stmt, Ty, Unary};

use super::RESERVED_BYTES;

const NOT_FOR_THIS_TARGET: &str = "the target has no subgroups, matrix tiles or integer dot products";

fn vector(lane: u32) -> String {
    format!("v128.const i32x4 {lane} {lane} {lane} {lane}")
}

fn local_type(ty: Ty) -> &'static str {
    if ty.lanes() > 1 { "v128" } else { family(ty) }
}

/// What starts the names of the instructions for a type.
fn family(ty: Ty) -> &'static str {
    match (ty.elem(), ty.lanes() > 1) {
        (Elem::F64, _) => "f64",
        (Elem::Long, _) => "i64",
        (Elem::F32, true) => "f32x4",
        (Elem::F32, false) => "f32",
        (_, true) => "i32x4",
        (_, false) => "i32",
    }
}

fn lanes_of(ty: Ty) -> &'static str {
    family(Ty::Vector(ty.elem(), 4))
}

fn get(id: Id) -> String {
    format!("local.get $v{}", id.0)
}

struct Printer<'a> {
    kernel: &'a Kernel,
    tables: &'a [(&'a [u32], u32)],
    definitions: BTreeMap<Id, &'a Expr>,
    code: String,
}

/// The function of one workgroup, and the export that calls it for each. Engines optimize a function between calls.
pub(super) fn print(kernel: &Kernel, name: &str, tables: &[(&[u32], u32)]) -> String {
    let mut p = Printer { kernel, tables, definitions: BTreeMap::new(), code: String::new() };
    p.block(&kernel.body);
    let arguments = 0..kernel.buffers.len() + kernel.scalars;
    let values = p.definitions.keys().map(|&id| format!("(local $v{} {})", id.0, local_type(p.ty(id))));
    let variables =
        kernel.variables.iter().enumerate().map(|(number, &ty)| format!("(local $x{number} {})", local_type(ty)));
    let locals: String =
        arguments.clone().map(|number| format!("(local $a{number} i32)")).chain(values).chain(variables).collect();
    let loads: String = arguments
        .map(|number| format!("local.get $args i32.load offset={} local.set $a{number}\n", 4 * number))
        .collect();
    let again = |counter: &str, end: &str| {
        format!("local.get ${counter} i32.const 1 i32.add local.tee ${counter} {end} i32.lt_u br_if 0 end\n")
    };
    let parameters = "(param $args i32) (param $g0 i32) (param $g1 i32) (param $g2 i32)";
    format!(
        "(func ${name} {parameters} (local $thread i32) {locals}\n{loads}loop\n{}{})\n\
         (func (export \"{name}\") {parameters} (local $x i32) (local $y i32) (local $z i32)\n\
         local.get $g0 i32.eqz local.get $g1 i32.eqz i32.or local.get $g2 i32.eqz i32.or br_if 0\n\
         loop i32.const 0 local.set $y loop i32.const 0 local.set $x loop\n\
         local.get $args local.get $x local.get $y local.get $z call ${name}\n{}{}{})\n",
        p.code,
        again("thread", &format!("i32.const {}", kernel.threads)),
        again("x", "local.get $g0"),
        again("y", "local.get $g1"),
        again("z", "local.get $g2"),
    )
}

impl<'a> Printer<'a> {
    fn ty(&self, id: Id) -> Ty {
        self.kernel.types[id.0 as usize]
    }

    fn line(&mut self, text: &str) {
        self.code.extend([text, "\n"]);
    }

    fn block(&mut self, block: &'a [Stmt]) {
        block.iter().for_each(|stmt| self.statement(stmt));
    }

    fn statement(&mut self, stmt: &'a Stmt) {
        match *stmt {
            Stmt::Let(id, ref expr) => {
                self.definitions.insert(id, expr);
                self.line(&format!("{} local.set $v{}", self.expression(self.ty(id), expr), id.0));
            }
            Stmt::Set(variable, value) => self.line(&format!("{} local.set $x{variable}", get(value))),
            Stmt::Store(memory, index, value) => {
                let (ty, (address, offset)) = (self.ty(value), self.address(memory, index, self.ty(value)));
                let store = if ty.lanes() == 2 {
                    format!("v128.store64_lane {offset} 0")
                } else {
                    format!("{}.store {offset}", local_type(ty))
                };
                self.line(&format!("{address} {} {store}", get(value)));
            }
            Stmt::If(condition, ref body) => {
                self.line(&format!("{} if", get(condition)));
                self.block(body);
                self.line("end");
            }
            Stmt::While { ref head, condition, ref body } => {
                self.line("block loop");
                self.block(head);
                self.line(&format!("{} i32.eqz br_if 1", get(condition)));
                self.block(body);
                self.line("br 0 end end");
            }
            // On this target no thread reads what another has written.
            Stmt::Barrier(_) => {}
            Stmt::StoreTile(..)
            | Stmt::StartMatMul(_)
            | Stmt::AwaitMatMuls(_)
            | Stmt::StartCopy(_)
            | Stmt::AwaitCopies(_) => unreachable!("{NOT_FOR_THIS_TARGET}"),
        }
    }

    fn constant_of(&self, id: Id) -> Option<u32> {
        if let Expr::Constant(bits) = self.definitions[&id] { Some(*bits) } else { None }
    }

    /// What pushes an element's address, and the offset that goes with it. Neighbours then share the former.
    fn address(&self, memory: Memory, index: Id, ty: Ty) -> (String, String) {
        let shift = ty.bytes().ilog2();
        let scaled = |index: Id| format!("{} i32.const {shift} i32.shl", get(index));
        let start = match memory {
            Memory::Buffer(buffer) => {
                let (index, added) = match *self.definitions[&index] {
                    Expr::Binary(Binary::Add, rest, last) => self
                        .constant_of(last)
                        .filter(|&n| n < RESERVED_BYTES >> shift)
                        .map_or((index, 0), |n| (rest, n)),
                    _ => (index, 0),
                };
                return (
                    format!("local.get $a{buffer} {} i32.add", scaled(index)),
                    format!("offset={}", added << shift),
                );
            }
            Memory::Shared(array) => self.kernel.shared[..array].iter().map(|(ty, len)| ty.bytes() * len).sum(),
            Memory::Table(table) => {
                self.tables
                    .iter()
                    .find(|(known, _)| *known == self.kernel.tables[table])
                    .expect("every table is placed")
                    .1
            }
        };
        (scaled(index), format!("offset={start}"))
    }

    fn expression(&self, ty: Ty, expr: &Expr) -> String {
        match *expr {
            Expr::Constant(bits) if ty.lanes() > 1 => {
                vector(if ty.elem() == Elem::Bool { bits.wrapping_neg() } else { bits })
            }
            Expr::Constant(bits) if ty == Ty::F32 => format!("i32.const {bits} f32.reinterpret_i32"),
            Expr::Constant(bits) => format!("i32.const {bits}"),
            Expr::Builtin(Builtin::Group(axis)) => format!("local.get $g{axis}"),
            Expr::Builtin(Builtin::Lane) | Expr::Clock => "i32.const 0".into(),
            Expr::Builtin(_) => "local.get $thread".into(),
            Expr::Argument(number) => format!("local.get $a{}", self.kernel.buffers.len() + number),
            Expr::Unary(op, a) => format!("{} {}", get(a), unary(op, self.ty(a), ty, &get(a))),
            Expr::Binary(op, a, b) => binary(op, self.ty(a), &get(a), &get(b), self.constant_of(b)),
            Expr::MulAdd(a, b, c) => format!("{} {} {3}.mul {} {3}.add", get(a), get(b), get(c), family(ty)),
            Expr::Select(condition, a, b) => {
                let choice = if self.ty(condition).lanes() > 1 { "v128.bitselect" } else { "select" };
                format!("{} {} {} {choice}", get(a), get(b), get(condition))
            }
            Expr::Compose(ref parts) => self.compose(ty, parts),
            Expr::Extract(a, lane) => format!("{} {}.extract_lane {lane}", get(a), lanes_of(ty)),
            Expr::Get(variable) => format!("local.get $x{variable}"),
            Expr::Load(memory, index) => {
                let (address, offset) = self.address(memory, index, ty);
                format!("{address} {}.load{} {offset}", local_type(ty), if ty.lanes() == 2 { "64_zero" } else { "" })
            }
            Expr::Atomic(op, buffer, index, value) => {
                let (address, offset) = self.address(Memory::Buffer(buffer), index, ty);
                let (kind, old) = (family(ty), format!("{address} {}.load {offset}", family(ty)));
                let new = match op {
                    Atomic::Add => format!("{old} {} {kind}.add", get(value)),
                    Atomic::ReplaceIf(expected) => {
                        format!("{} {old} {old} {} {kind}.eq select", get(value), get(expected))
                    }
                };
                format!("{old} {address} {new} {kind}.store {offset}")
            }
            Expr::ShuffleXor(..) | Expr::LoadTile(_) | Expr::SharedAtomic(..) => unreachable!("{NOT_FOR_THIS_TARGET}"),
        }
    }

    fn compose(&self, ty: Ty, parts: &[Id]) -> String {
        let lane = |part: &Id| {
            if let Expr::Extract(whole, lane) = *self.definitions[part] { Some((whole, lane)) } else { None }
        };
        if let Some(lanes) = parts.iter().map(lane).collect::<Option<Vec<_>>>()
            && let [first, last] = [lanes[0].0, lanes[lanes.len() - 1].0]
            && lanes.iter().all(|(whole, _)| [first, last].contains(whole))
        {
            let start = |&(whole, lane): &(Id, u32)| 4 * lane + if whole == first { 0 } else { 16 };
            let bytes = lanes.iter().cycle().take(4).map(start).flat_map(|start| start..start + 4);
            return format!(
                "{} {} i8x16.shuffle{}",
                get(first),
                get(last),
                bytes.map(|byte| format!(" {byte}")).collect::<String>()
            );
        }
        let mut code = match self.constant_of(parts[0]).filter(|_| ty.elem() != Elem::Bool) {
            Some(bits) => vector(bits),
            None => format!("{} {}.splat", get(parts[0]), family(ty)),
        };
        for (lane, &part) in parts.iter().enumerate().filter(|&(_, &part)| part != parts[0]) {
            code += &format!(" {} {}.replace_lane {lane}", get(part), family(ty));
        }
        if ty.elem() == Elem::Bool { code + " i32x4.neg" } else { code }
    }
}

fn sign(elem: Elem) -> &'static str {
    match elem {
        Elem::F16 | Elem::F32 | Elem::F64 => "",
        Elem::I32 => "_s",
        Elem::U32 | Elem::Long | Elem::Bool => "_u",
    }
}

/// What follows the operand, which `a` pushes again.
fn unary(op: Unary, from: Ty, to: Ty, a: &str) -> String {
    let (is_vector, source, result) = (from.lanes() > 1, family(from), family(to));
    let of_vectors = |name: &str| {
        if is_vector { format!("call ${name}") } else { format!("f32x4.splat call ${name} f32x4.extract_lane 0") }
    };
    match op {
        Unary::Neg if source == "i32" => "i32.const -1 i32.mul".into(),
        Unary::Abs if source == "i32" => format!("i32.const 0 {a} i32.sub {a} i32.const 0 i32.ge_s select"),
        Unary::Not if is_vector => "v128.not".into(),
        Unary::Not if from == Ty::BOOL => "i32.eqz".into(),
        Unary::Not => "i32.const -1 i32.xor".into(),
        Unary::CountOnes => "i32.popcnt".into(),
        Unary::IsNan => format!("{a} {source}.ne"),
        Unary::Convert | Unary::Bitcast if source == result => String::new(),
        Unary::Convert if (from, to) == (Ty::F32, Ty::F64) => "f64.promote_f32".into(),
        Unary::Convert if (from, to) == (Ty::F64, Ty::F32) => "f32.demote_f64".into(),
        Unary::Convert if to.is_float() => format!("{result}.convert_{source}{}", sign(from.elem())),
        Unary::Convert => format!("{result}.trunc_sat_{source}{}", sign(to.elem())),
        Unary::Bitcast if is_vector && to.lanes() == 1 => format!("{result}x2.extract_lane 0"),
        Unary::Bitcast if is_vector => String::new(),
        Unary::Bitcast if to.lanes() > 1 => format!("{source}x2.splat"),
        Unary::Bitcast => format!("{result}.reinterpret_{source}"),
        Unary::Exp => of_vectors("exp"),
        Unary::Exp2 => of_vectors("exp2"),
        Unary::Tanh => of_vectors("tanh"),
        Unary::Rsqrt => of_vectors("rsqrt"),
        Unary::Log => "call $log".into(),
        Unary::PackHalves => "call $pack_halves".into(),
        Unary::UnpackHalves => "call $unpack_halves".into(),
        Unary::RoundEven => format!("{source}.nearest"),
        Unary::Neg => format!("{source}.neg"),
        Unary::Abs => format!("{source}.abs"),
        Unary::Sqrt => format!("{source}.sqrt"),
        Unary::Floor => format!("{source}.floor"),
        Unary::Ceil => format!("{source}.ceil"),
        Unary::Trunc => format!("{source}.trunc"),
    }
}

/// `known` is the second operand, if it is a constant.
fn binary(op: Binary, ty: Ty, a: &str, b: &str, known: Option<u32>) -> String {
    let (kind, sign, is_vector) = (family(ty), sign(ty.elem()), ty.lanes() > 1);
    let bits = if is_vector { "v128" } else { "i32" };
    let instruction = match op {
        Binary::Min | Binary::Max => {
            let (name, order) = if op == Binary::Min { ("min", "lt") } else { ("max", "gt") };
            match kind {
                "f32x4" => format!("f32x4.p{name}"),
                "i32x4" => format!("i32x4.{name}{sign}"),
                "f32" | "f64" => format!("{kind}.{name}"),
                _ => format!("{a} {b} i32.{order}{sign} select"),
            }
        }
        // A division by zero would trap, where kernels only need any result.
        Binary::Div | Binary::Rem if kind == "i32" => {
            let guard =
                if known.is_some_and(|divisor| divisor > 0) { String::new() } else { format!("{b} i32.eqz i32.or ") };
            format!("{guard}i32.{}{sign}", if op == Binary::Div { "div" } else { "rem" })
        }
        Binary::Div => format!("{kind}.div"),
        Binary::Pow => "call $pow".into(),
        Binary::Add => format!("{kind}.add"),
        Binary::Sub => format!("{kind}.sub"),
        Binary::Mul => format!("{kind}.mul"),
        Binary::And => format!("{bits}.and"),
        Binary::Or => format!("{bits}.or"),
        Binary::Xor => format!("{bits}.xor"),
        Binary::Shl => format!("{kind}.shl"),
        Binary::Shr => format!("{kind}.shr{sign}"),
        Binary::Eq => format!("{kind}.eq"),
        Binary::Ne => format!("{kind}.ne"),
        Binary::Lt => format!("{kind}.lt{sign}"),
        Binary::Le => format!("{kind}.le{sign}"),
        Binary::Rem | Binary::DotBytes | Binary::PickBytes => unreachable!("{NOT_FOR_THIS_TARGET}"),
    };
    format!("{a} {b} {instruction}")
}
