//! Removes values that nothing uses, so that templates may compute freely.

use super::{Atomic, Expr, GroupOperands, Id, Kernel, Stmt};

pub(super) fn prune(kernel: &mut Kernel) {
    let mut used = vec![false; kernel.types.len()];
    sweep(&mut kernel.body, &mut used);
}

/// Uses follow definitions, so one backward pass finds everything.
fn sweep(block: &mut Vec<Stmt>, used: &mut [bool]) {
    block.reverse();
    block.retain_mut(|stmt| {
        let operands = match stmt {
            Stmt::Let(id, expr)
                if !used[id.0 as usize] && !matches!(expr, Expr::Atomic(..) | Expr::SharedAtomic(..)) =>
            {
                return false;
            }
            Stmt::Let(_, expr) => operands(expr),
            Stmt::Set(_, value) => vec![*value],
            Stmt::Store(_, index, value) => vec![*index, *value],
            Stmt::StoreTile(tile, value) => vec![tile.index, *value],
            Stmt::If(condition, body) => {
                sweep(body, used);
                vec![*condition]
            }
            Stmt::While { head, condition, body } => {
                sweep(body, used);
                used[condition.0 as usize] = true;
                sweep(head, used);
                vec![]
            }
            Stmt::StartMatMul(matmul) => match &matmul.operands {
                GroupOperands::Staged { starts, .. } => starts.to_vec(),
                GroupOperands::Held { a, b } => [&a[..], &[*b]].concat(),
            },
            Stmt::StartCopy(copy) => vec![copy.to, copy.from, copy.condition],
            Stmt::Barrier(_) | Stmt::AwaitMatMuls(_) | Stmt::AwaitCopies(_) => vec![],
        };
        for id in operands {
            used[id.0 as usize] = true;
        }
        true
    });
    block.reverse();
}

fn operands(expr: &Expr) -> Vec<Id> {
    match *expr {
        Expr::Constant(_) | Expr::Clock | Expr::Builtin(_) | Expr::Argument(_) | Expr::Get(_) => vec![],
        Expr::Unary(_, a) | Expr::Extract(a, _) | Expr::ShuffleXor(a, _) | Expr::Load(_, a) => vec![a],
        Expr::LoadTile(tile) => vec![tile.index],
        Expr::MulAdd(a, b, c) | Expr::Select(a, b, c) | Expr::Atomic(Atomic::ReplaceIf(a), _, b, c) => vec![a, b, c],
        Expr::SharedAtomic(Atomic::ReplaceIf(a), _, b, c) => vec![a, b, c],
        Expr::Binary(_, a, b) | Expr::Atomic(_, _, a, b) | Expr::SharedAtomic(_, _, a, b) => vec![a, b],
        Expr::Compose(ref parts) => parts.clone(),
    }
}
