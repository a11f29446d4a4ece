//! For a target whose vectors are real: four numbers that are computed alike become one computation on vectors.

use super::{Binary, Builder, Elem, Expr, Id, Ty, Unary, Val};

impl Builder {
    /// The vector of four scalars, computed from vectors of their operands as far back as they have the same form.
    /// Only pure operations are repeated, and the scalars that nothing else uses are pruned.
    pub(super) fn packed<'k>(&'k self, parts: &[Val<'k>]) -> Option<Val<'k>> {
        let (elem, forms) = (parts[0].ty().elem(), parts.iter().map(|part| part.definition()).collect::<Vec<_>>());
        let shapes: Vec<_> = forms.iter().map(|form| self.shape_of(form)).collect::<Option<_>>()?;
        if parts.iter().all(|part| part.id == parts[0].id) || shapes.iter().any(|shape| shape.0 != shapes[0].0) {
            return None;
        }
        let is_shared = |operand: usize| shapes.iter().all(|(_, operands)| operands[operand] == shapes[0].1[operand]);
        let vector = |operand: usize| {
            let scalars: Vec<_> = shapes.iter().map(|(_, operands)| Val::new(self, operands[operand])).collect();
            let key = [usize::MAX].into_iter().chain(scalars.iter().map(|scalar| scalar.id.0 as usize)).collect();
            self.remember(key, || self.vector(&scalars)).id
        };
        let expr = match forms[0] {
            Expr::Unary(op, _) => Expr::Unary(op, vector(0)),
            // All lanes shift by one count, which stays a scalar.
            Expr::Binary(op @ (Binary::Shl | Binary::Shr), _, count) => {
                Expr::Binary(op, is_shared(1).then(|| vector(0))?, count)
            }
            Expr::Binary(op, ..) => Expr::Binary(op, vector(0), vector(1)),
            Expr::Select(condition, ..) => {
                Expr::Select(if is_shared(0) { condition } else { vector(0) }, vector(1), vector(2))
            }
            _ => Expr::MulAdd(vector(0), vector(1), vector(2)),
        };
        Some(self.pure(Ty::Vector(elem, 4), expr))
    }

    /// An operation that vectors have, without its operands but with their type, and those operands.
    fn shape_of(&self, expr: &Expr) -> Option<((Expr, Ty), Vec<Id>)> {
        let none = Id(0);
        let (blank, operands) = match *expr {
            Expr::Unary(Unary::Log | Unary::PackHalves | Unary::UnpackHalves, _) => {
                return None;
            }
            Expr::Binary(Binary::Pow | Binary::Rem | Binary::DotBytes | Binary::PickBytes, ..) => return None,
            Expr::Binary(Binary::Div, a, _) if self.ty(a).elem() != Elem::F32 => return None,
            Expr::Unary(op, a) => (Expr::Unary(op, none), vec![a]),
            Expr::Binary(op, a, b) => (Expr::Binary(op, none, none), vec![a, b]),
            Expr::Select(condition, a, b) => (Expr::Select(none, none, none), vec![condition, a, b]),
            Expr::MulAdd(a, b, c) => (Expr::MulAdd(none, none, none), vec![a, b, c]),
            _ => return None,
        };
        let ty = self.ty(operands[0]);
        let is_word = |id: &Id| self.ty(*id).lanes() == 1 && self.ty(*id).bytes() == 4;
        operands.iter().all(is_word).then_some(((blank, ty), operands))
    }
}
