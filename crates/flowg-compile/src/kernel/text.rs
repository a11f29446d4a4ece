//! The Kernel IR as text, for people and for tests. Values are numbered in the order of their definitions.

use std::collections::HashMap;
use std::fmt;

use super::{AsyncCopy, Atomic, Builtin, Elem, Expr, GroupMatMul, GroupOperands, Id, Kernel, Memory, Stmt, Tile, Ty};

fn lower(name: impl fmt::Debug) -> String {
    let mut text = String::new();
    for (index, letter) in format!("{name:?}").char_indices() {
        text.extend((index > 0 && letter.is_uppercase()).then_some('_'));
        text.extend(letter.to_lowercase());
    }
    text
}

impl fmt::Display for Ty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Vector(elem, 1) => f.write_str(&lower(elem)),
            Self::Vector(elem, lanes) => write!(f, "{}x{lanes}", lower(elem)),
            Self::Matrix(role, rows, columns) => write!(f, "tile<{}, {rows}x{columns}>", lower(role)),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer(number) => write!(f, "buffer{number}"),
            Self::Shared(number) => write!(f, "shared{number}"),
            Self::Table(number) => write!(f, "table{number}"),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let buffers = self.buffers.iter().enumerate().map(|(i, access)| format!("{} buffer{i}", lower(access)));
        let arguments: Vec<_> = buffers.chain((0..self.scalars).map(|i| format!("scalar{i}"))).collect();
        writeln!(f, "({}) threads={} {{", arguments.join(", "), self.threads)?;
        for (number, (ty, len)) in self.shared.iter().enumerate() {
            writeln!(f, "  shared{number}: {ty}[{len}]")?;
        }
        for (number, table) in self.tables.iter().enumerate() {
            writeln!(f, "  table{number} = {:?}", table.iter().map(|&bits| f32::from_bits(bits)).collect::<Vec<_>>())?;
        }
        for (number, ty) in self.variables.iter().enumerate() {
            writeln!(f, "  var{number}: {ty}")?;
        }
        if self.foreign.is_some() {
            writeln!(f, "  a custom operation's own code")?;
        }
        Printer { kernel: self, f, names: HashMap::new(), count: 0, depth: 0 }.block(&self.body)?;
        writeln!(f, "}}")
    }
}

struct Printer<'a, 'f> {
    kernel: &'a Kernel,
    f: &'a mut fmt::Formatter<'f>,
    /// Constants and scalar arguments are spelled where they are used.
    names: HashMap<Id, String>,
    count: usize,
    depth: usize,
}

impl Printer<'_, '_> {
    fn name(&self, id: Id) -> &str {
        self.names.get(&id).map_or("<undefined>", String::as_str)
    }

    fn line(&mut self, text: &str) -> fmt::Result {
        writeln!(self.f, "{:1$}{text}", "", 2 * self.depth)
    }

    fn block(&mut self, block: &[Stmt]) -> fmt::Result {
        self.depth += 1;
        block.iter().try_for_each(|stmt| self.statement(stmt))?;
        self.depth -= 1;
        Ok(())
    }

    fn statement(&mut self, stmt: &Stmt) -> fmt::Result {
        match *stmt {
            Stmt::Let(id, ref expr) => self.definition(id, expr),
            Stmt::Set(variable, value) => self.line(&format!("var{variable} = {}", self.name(value))),
            Stmt::Store(memory, index, value) => {
                self.line(&format!("{memory}[{}] = {}", self.name(index), self.name(value)))
            }
            Stmt::StoreTile(tile, value) => self.line(&format!("{} = {}", self.tile(tile), self.name(value))),
            Stmt::StartMatMul(GroupMatMul { ref sums, shared, ref operands }) => {
                let staged = |start| format!("shared{shared}[{}]", self.name(start));
                let operands = match *operands {
                    GroupOperands::Staged { starts: [a, b], stride, pitch, depth } => {
                        format!("{}, {}, stride {stride}, pitch {pitch}, depth {depth}", staged(a), staged(b))
                    }
                    GroupOperands::Held { ref a, b } => {
                        let tiles: Vec<_> = a.iter().map(|&tile| self.name(tile).to_string()).collect();
                        format!("[{}], {}", tiles.join(", "), staged(b))
                    }
                };
                let sums = sums.iter().map(|sum| format!("var{sum}")).collect::<Vec<_>>().join(", ");
                self.line(&format!("start {sums} += matmul({operands})"))
            }
            Stmt::AwaitMatMuls(pending) => self.line(&format!("await all matmuls but {pending}")),
            Stmt::StartCopy(AsyncCopy { shared, to, buffer, from, condition }) => {
                let [to, from, condition] = [to, from, condition].map(|id| self.name(id));
                self.line(&format!("start shared{shared}[{to}] = select({condition}, buffer{buffer}[{from}], 0)"))
            }
            Stmt::AwaitCopies(pending) => self.line(&format!("await all batches of copies but {pending}")),
            Stmt::If(condition, ref body) => {
                self.line(&format!("if {} {{", self.name(condition)))?;
                self.block(body)?;
                self.line("}")
            }
            Stmt::While { ref head, condition, ref body } => {
                self.line("loop {")?;
                self.block(head)?;
                self.line(&format!("  break unless {}", self.name(condition)))?;
                self.block(body)?;
                self.line("}")
            }
            Stmt::Barrier(scope) => self.line(&format!("barrier {}", lower(scope))),
        }
    }

    fn definition(&mut self, id: Id, expr: &Expr) -> fmt::Result {
        let ty = self.kernel.types.get(id.0 as usize).copied().unwrap_or(Ty::U32);
        let (text, mut name) = (self.expression(ty, expr), format!("%{}", self.count));
        if matches!(expr, Expr::Constant(_) | Expr::Argument(_)) {
            name = text;
        } else {
            self.line(&format!("{name}: {ty} = {text}"))?;
            self.count += 1;
        }
        self.names.insert(id, name);
        Ok(())
    }

    fn tile(&self, Tile { shared, index, stride, column_major }: Tile) -> String {
        let lines = if column_major { "columns" } else { "rows" };
        format!("{lines}(shared{shared}[{}], stride {stride})", self.name(index))
    }

    fn call(&self, name: &str, operands: &[Id]) -> String {
        format!("{name}({})", operands.iter().map(|&id| self.name(id)).collect::<Vec<_>>().join(", "))
    }

    fn atomic(&self, op: Atomic, memory: Memory, index: Id, value: Id) -> String {
        let (place, value) = (format!("{memory}[{}]", self.name(index)), self.name(value));
        match op {
            Atomic::Add => format!("atomic_add({place}, {value})"),
            Atomic::ReplaceIf(expected) => format!("compare_exchange({place}, {}, {value})", self.name(expected)),
        }
    }

    fn expression(&self, ty: Ty, expr: &Expr) -> String {
        match *expr {
            Expr::Constant(bits) => constant(ty, bits),
            Expr::Builtin(Builtin::Group(axis)) => format!("group({axis})"),
            Expr::Builtin(builtin) => lower(builtin),
            Expr::Clock => "clock".into(),
            Expr::Argument(number) => format!("scalar{number}"),
            Expr::Unary(op, a) => self.call(&lower(op), &[a]),
            Expr::Binary(op, a, b) => self.call(&lower(op), &[a, b]),
            Expr::MulAdd(a, b, c) => self.call("mul_add", &[a, b, c]),
            Expr::Select(condition, a, b) => self.call("select", &[condition, a, b]),
            Expr::Compose(ref parts) => self.call("vector", parts),
            Expr::Extract(a, lane) => format!("{}.{lane}", self.name(a)),
            Expr::ShuffleXor(a, mask) => format!("shuffle_xor({}, {mask})", self.name(a)),
            Expr::Get(variable) => format!("var{variable}"),
            Expr::Load(memory, index) => format!("{memory}[{}]", self.name(index)),
            Expr::LoadTile(tile) => self.tile(tile),
            Expr::Atomic(op, buffer, index, value) => self.atomic(op, Memory::Buffer(buffer), index, value),
            Expr::SharedAtomic(op, array, index, value) => self.atomic(op, Memory::Shared(array), index, value),
        }
    }
}

fn constant(ty: Ty, bits: u32) -> String {
    let number = match ty.elem() {
        Elem::Bool => (bits != 0).to_string(),
        Elem::I32 => format!("{}i", bits as i32),
        Elem::F32 => format!("{:?}", f32::from_bits(bits)),
        Elem::F16 => format!("{:?}h", half::f16::from_bits(bits as u16)),
        _ if bits < 1 << 20 => bits.to_string(),
        _ => format!("{bits:#x}"),
    };
    if matches!(ty, Ty::Vector(_, 1)) { number } else { format!("{ty}({number})") }
}
