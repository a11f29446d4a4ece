//! The rules of the Kernel IR, which printers rely on.

use super::{Atomic, Binary, Builtin, Elem, Expr, GroupOperands, Id, Kernel, Memory, Role, Stmt, Tile, Ty, Unary};

/// A rule of the Kernel IR that a kernel breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{statement}: {cause}")]
pub struct Invalid {
    statement: String,
    cause: &'static str,
}

type Checked<T = ()> = Result<T, &'static str>;

fn require(holds: bool, cause: &'static str) -> Checked {
    holds.then_some(()).ok_or(cause)
}

impl Kernel {
    /// Checks that each value is defined once, before its uses and in their scope, and that all types agree.
    pub fn verify(&self) -> Result<(), Invalid> {
        let states = vec![State::Undefined; self.types.len()];
        Verifier { kernel: self, states, open: Vec::new() }.scope(|verifier| verifier.statements(&self.body))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Undefined,
    InScope,
    Ended,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    states: Vec<State>,
    /// The values in scope, oldest first.
    open: Vec<Id>,
}

impl Verifier<'_> {
    fn scope(&mut self, check: impl FnOnce(&mut Self) -> Result<(), Invalid>) -> Result<(), Invalid> {
        let outer = self.open.len();
        check(self)?;
        self.open.drain(outer..).for_each(|id| self.states[id.0 as usize] = State::Ended);
        Ok(())
    }

    fn statements(&mut self, block: &[Stmt]) -> Result<(), Invalid> {
        block.iter().try_for_each(|stmt| match stmt {
            Stmt::If(condition, body) => self.condition(*condition).and_then(|()| self.scope(|v| v.statements(body))),
            Stmt::While { head, condition, body } => self.scope(|v| {
                v.statements(head)?;
                v.condition(*condition)?;
                v.statements(body)
            }),
            _ => self.simple(stmt).map_err(|cause| Invalid { statement: format!("{stmt:?}"), cause }),
        })
    }

    fn condition(&self, id: Id) -> Result<(), Invalid> {
        let is_truth = self.ty(id).and_then(|ty| require(ty == Ty::BOOL, "a condition is a truth value"));
        is_truth.map_err(|cause| Invalid { statement: format!("the condition {id:?}"), cause })
    }

    fn ty(&self, id: Id) -> Checked<Ty> {
        require(self.states.get(id.0 as usize) == Some(&State::InScope), "an operand is not in scope")?;
        Ok(self.kernel.types[id.0 as usize])
    }

    fn variable(&self, number: usize) -> Checked<Ty> {
        self.kernel.variables.get(number).copied().ok_or("there is no such variable")
    }

    fn simple(&mut self, stmt: &Stmt) -> Checked {
        match *stmt {
            Stmt::Let(id, ref expr) => {
                require(self.states.get(id.0 as usize) == Some(&State::Undefined), "the value is defined twice")?;
                require(self.gives(expr, self.kernel.types[id.0 as usize])?, "the types do not suit the operation")?;
                self.states[id.0 as usize] = State::InScope;
                self.open.push(id);
                Ok(())
            }
            Stmt::Set(variable, value) => require(self.variable(variable)? == self.ty(value)?, "the types differ"),
            Stmt::Store(memory, index, value) => self.access(memory, index, self.ty(value)?, true),
            Stmt::StoreTile(tile, value) => self.tile(tile, self.ty(value)?),
            Stmt::StartMatMul(ref matmul) => {
                let is_left = |&tile: &Id| self.ty(tile) == Ok(Ty::Matrix(Role::A, 16, 16));
                let (starts, has_blocks) = match &matmul.operands {
                    GroupOperands::Staged { starts, depth, .. } => (&starts[..], depth.is_multiple_of(64)),
                    GroupOperands::Held { a, b } => (std::slice::from_ref(b), a.len() == 4 && a.iter().all(is_left)),
                };
                starts.iter().try_for_each(|&at| self.access(Memory::Shared(matmul.shared), at, Ty::U32X4, false))?;
                let is_tile = |&sum: &usize| self.variable(sum) == Ok(Ty::Matrix(Role::Sum, 16, 16));
                let suits = (1..=16).contains(&matmul.sums.len()) && has_blocks && matmul.shared == 0;
                require(suits && matmul.sums.iter().all(is_tile), "it is no matmul of whole tiles")
            }
            Stmt::StartCopy(copy) => {
                let (ty, _) = *self.kernel.shared.get(copy.shared).ok_or("there is no such array")?;
                self.access(Memory::Shared(copy.shared), copy.to, ty, true)?;
                self.access(Memory::Buffer(copy.buffer), copy.from, ty, false)?;
                require(self.ty(copy.condition)? == Ty::BOOL, "a condition is a truth value")
            }
            _ => Ok(()),
        }
    }

    fn access(&self, memory: Memory, index: Id, ty: Ty, writes: bool) -> Checked {
        require(self.ty(index)? == Ty::U32, "an index is an unsigned word")?;
        let suits = match memory {
            Memory::Buffer(buffer) => {
                let access = *self.kernel.buffers.get(buffer).ok_or("there is no such buffer")?;
                require(!writes || !access.is_read_only(), "the buffer is only to be read")?;
                matches!(ty, Ty::Vector(Elem::U32, 1 | 2 | 4) | Ty::LONG)
            }
            Memory::Shared(array) => {
                let held = self.kernel.shared.get(array).ok_or("there is no such array")?.0;
                let is_part = !writes && held == Ty::U32X4 && matches!(ty, Ty::Vector(Elem::U32, 1 | 2));
                held == ty || is_part && self.kernel.any(|stmt| matches!(stmt, Stmt::StartCopy(_)))
            }
            Memory::Table(table) => table < self.kernel.tables.len() && ty == Ty::F32 && !writes,
        };
        require(suits, "the array does not hold that type")
    }

    fn tile(&self, tile: Tile, ty: Ty) -> Checked {
        require(tile.shared < self.kernel.shared.len(), "there is no such array")?;
        require(self.ty(tile.index)? == Ty::U32 && matches!(ty, Ty::Matrix(..)), "it is no tile at an index")
    }

    fn atomic(&self, op: Atomic, memory: Memory, [index, value]: [Id; 2], ty: Ty) -> Checked<bool> {
        self.access(memory, index, ty, true)?;
        let expected = if let Atomic::ReplaceIf(expected) = op { self.ty(expected)? } else { ty };
        Ok(matches!(ty, Ty::U32 | Ty::LONG) && self.ty(value)? == ty && expected == ty)
    }

    /// Whether an expression can have this type.
    fn gives(&self, expr: &Expr, ty: Ty) -> Checked<bool> {
        Ok(match *expr {
            Expr::Constant(_) => !matches!(ty.elem(), Elem::F64 | Elem::Long),
            Expr::Builtin(Builtin::Group(axis)) => axis < 3 && ty == Ty::U32,
            Expr::Builtin(_) | Expr::Clock => ty == Ty::U32,
            Expr::Argument(number) => number < self.kernel.scalars && ty == Ty::U32,
            Expr::Unary(op, a) => unary_gives(op, self.ty(a)?, ty),
            Expr::Binary(op, a, b) => binary_gives(op, [self.ty(a)?, self.ty(b)?], ty),
            Expr::MulAdd(a, b, c) => match [self.ty(a)?, self.ty(b)?, self.ty(c)?] {
                [Ty::Matrix(Role::A, m, k), Ty::Matrix(Role::B, depth, n), sum]
                | [Ty::Matrix(Role::A32, m, k), Ty::Matrix(Role::B32, depth, n), sum] => {
                    k == depth && sum == Ty::Matrix(Role::Sum, m, n) && ty == sum
                }
                types => types == [ty; 3] && ty.is_float(),
            },
            Expr::Select(condition, a, b) => {
                [Ty::BOOL, Ty::Vector(Elem::Bool, ty.lanes())].contains(&self.ty(condition)?)
                    && [self.ty(a)?, self.ty(b)?] == [ty; 2]
            }
            Expr::Compose(ref parts) => {
                let types = parts.iter().map(|&part| self.ty(part)).collect::<Checked<Vec<_>>>()?;
                match ty {
                    Ty::Vector(elem, lanes) => {
                        (2..=4).contains(&lanes) && types == vec![Ty::Vector(elem, 1); lanes as usize]
                    }
                    Ty::Matrix(Role::Sum, 16, 16) => types == [Ty::F32; 8],
                    Ty::Matrix(_, rows, columns) => [rows, columns] == [16; 2] && types == [Ty::U32; 4],
                }
            }
            Expr::Extract(a, lane) if self.ty(a)? == Ty::Matrix(Role::Sum, 16, 16) => lane < 8 && ty == Ty::F32,
            Expr::Extract(a, lane) => lane < self.ty(a)?.lanes() && ty == Ty::Vector(self.ty(a)?.elem(), 1),
            Expr::ShuffleXor(a, _) => self.ty(a)? == ty,
            Expr::Get(variable) => self.variable(variable)? == ty,
            Expr::Load(memory, index) => self.access(memory, index, ty, false).map(|()| true)?,
            Expr::LoadTile(tile) => self.tile(tile, ty).map(|()| true)?,
            Expr::Atomic(op, buffer, index, value) => self.atomic(op, Memory::Buffer(buffer), [index, value], ty)?,
            Expr::SharedAtomic(op, array, index, value) => {
                self.atomic(op, Memory::Shared(array), [index, value], ty)?
            }
        })
    }
}

fn unary_gives(op: Unary, from: Ty, to: Ty) -> bool {
    match op {
        Unary::Neg | Unary::Abs => from == to && from.elem() != Elem::Bool,
        Unary::Not | Unary::CountOnes => from == to && !from.is_float(),
        Unary::Exp | Unary::Exp2 | Unary::Log | Unary::Rsqrt | Unary::Tanh => from == to && from.elem() == Elem::F32,
        Unary::Sqrt | Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::RoundEven => from == to && from.is_float(),
        Unary::IsNan => from.is_float() && to == Ty::Vector(Elem::Bool, from.lanes()),
        Unary::Convert => from.lanes() == to.lanes() && ![from.elem(), to.elem()].contains(&Elem::Bool),
        Unary::Bitcast => from.bytes() == to.bytes() && ![from.elem(), to.elem()].contains(&Elem::Bool),
        Unary::PackHalves => (from, to) == (Ty::F32X2, Ty::U32),
        Unary::UnpackHalves => (from, to) == (Ty::U32, Ty::F32X2),
    }
}

fn binary_gives(op: Binary, [a, b]: [Ty; 2], to: Ty) -> bool {
    match op {
        // All lanes may shift by one count.
        Binary::Shl | Binary::Shr => a == to && !a.is_float() && [a, Ty::Vector(a.elem(), 1)].contains(&b),
        Binary::PickBytes => [a, b, to] == [Ty::Vector(Elem::U32, 2), Ty::U32, Ty::U32],
        _ if a != b || a == Ty::LONG => false,
        Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le => to == Ty::Vector(Elem::Bool, a.lanes()),
        Binary::And | Binary::Or | Binary::Xor => a == to && !a.is_float(),
        Binary::Rem => a == to && a.elem() == Elem::U32,
        Binary::Pow => a == to && a.elem() == Elem::F32,
        Binary::DotBytes => (a, to) == (Ty::U32, Ty::I32),
        Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Min | Binary::Max => {
            a == to && a.elem() != Elem::Bool
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::Access;

    #[test]
    fn each_kind_of_fault_is_named() {
        let (zero, loaded) = (Id(0), Id(1));
        let sound = Kernel {
            buffers: vec![Access::Read, Access::Write],
            types: vec![Ty::U32; 2],
            body: vec![
                Stmt::Let(zero, Expr::Constant(0)),
                Stmt::Let(loaded, Expr::Load(Memory::Buffer(0), zero)),
                Stmt::Store(Memory::Buffer(1), zero, loaded),
            ],
            ..Kernel::default()
        };
        assert_eq!(sound.verify(), Ok(()));
        type Damage = fn(&mut Kernel);
        let faults: [(Damage, &str); 6] = [
            (|kernel| kernel.body.swap(0, 1), "not in scope"),
            (|kernel| kernel.body.push(kernel.body[0].clone()), "defined twice"),
            (|kernel| kernel.buffers[1] = Access::Read, "only to be read"),
            (|kernel| kernel.types[1] = Ty::F32, "does not hold"),
            (|kernel| kernel.body.push(Stmt::If(Id(0), vec![])), "truth value"),
            (|kernel| kernel.body[1] = Stmt::Let(Id(1), Expr::Unary(Unary::Exp, Id(0))), "do not suit"),
        ];
        for (damage, cause) in faults {
            let mut kernel = sound.clone();
            damage(&mut kernel);
            assert!(kernel.verify().unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
