//! What a kernel does about the way in which it was launched: indirectly, or before the one before it has ended.

use flowg_compile::Kernel;
use flowg_compile::kernel::{Access, Expr, Memory, Stmt};

use super::writer::{Class, Register, Writer};

/// The bytes of the arguments before the kernel's own: the address of its group counts or zero, and a word that is not
/// zero if it does not depend on the dispatch before it.
pub(super) const HEADER_BYTES: usize = 16;

/// Whether the first buffer that some statements touch may still be in use by an earlier dispatch, if they touch any.
fn depends(kernel: &Kernel, block: &[Stmt]) -> Option<bool> {
    block.iter().find_map(|stmt| match stmt {
        Stmt::Let(_, Expr::Load(Memory::Buffer(buffer), _)) => Some(kernel.buffers[*buffer] != Access::Constant),
        Stmt::StartCopy(copy) => Some(kernel.buffers[copy.buffer] != Access::Constant),
        Stmt::Let(_, Expr::Atomic(..) | Expr::Clock) | Stmt::Store(Memory::Buffer(_), ..) => Some(true),
        Stmt::If(_, body) => depends(kernel, body),
        Stmt::While { head, body, .. } => depends(kernel, head).or_else(|| depends(kernel, body)),
        _ => None,
    })
}

/// With dependent launch, a kernel waits for the one before it as late as it can, and has its weights on their way by then.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// Whether the dispatch is independent, if the target has dependent launch.
    is_independent: Option<Register>,
    /// Whether every path to here has waited.
    has_waited: bool,
}

impl Launch {
    /// Ends the workgroups past the counts of an indirect dispatch.
    pub(super) fn begin(w: &mut Writer<'_>, has_dependent_launch: bool) -> Self {
        let is_independent = has_dependent_launch.then(|| {
            let word = w.word("ld.param.u32", &[&"[arguments+8]"]);
            w.op(Class::Predicate, "setp.ne.u32", &[&word, &0])
        });
        let launch = Self { is_independent, has_waited: !has_dependent_launch };

        let (counts, runs) = (w.op(Class::Long, "ld.param.u64", &[&"[arguments]"]), w.label());
        let is_direct = w.op(Class::Predicate, "setp.eq.u64", &[&counts, &0]);
        w.line(format_args!("@{is_direct} bra.uni {runs}"));
        { launch }.wait(w);
        let mut is_inside = |(axis, offset): (char, u32)| {
            let group = w.word("mov.u32", &[&format_args!("%ctaid.{axis}")]);
            let count = w.word("ld.global.u32", &[&format_args!("[{counts}+{offset}]")]);
            w.op(Class::Predicate, "setp.lt.u32", &[&group, &count])
        };
        let [x, y, z] = [('x', 0), ('y', 4), ('z', 8)].map(&mut is_inside);
        let both = w.op(Class::Predicate, "and.pred", &[&x, &y]);
        let all = w.op(Class::Predicate, "and.pred", &[&both, &z]);
        w.line(format_args!("@{all} bra.uni {runs}"));
        launch.end(w);
        w.place(&runs);
        launch
    }

    /// The next dispatch may start only after this one's wait, so that no more than two are ever under way out of order.
    fn wait(&mut self, w: &mut Writer<'_>) {
        let Some(is_independent) = self.is_independent.filter(|_| !self.has_waited) else { return };
        let (waits, done) = (w.label(), w.label());
        w.line(format_args!("@!{is_independent} bra.uni {waits}"));
        // What came before the last barrier has ended, but may not be visible yet.
        w.line("fence.acq_rel.gpu");
        w.line(format_args!("bra.uni {done}"));
        w.place(&waits);
        w.line("griddepcontrol.wait");
        w.place(&done);
        w.line("griddepcontrol.launch_dependents");
        self.has_waited = true;
    }

    /// Waits before a statement that must, unless it is a block that starts with weights and so waits inside.
    pub(super) fn before(&mut self, w: &mut Writer<'_>, stmt: &Stmt) {
        if !self.has_waited && depends(w.kernel, std::slice::from_ref(stmt)) == Some(true) {
            self.wait(w);
        }
    }

    /// A kernel ends only after the one before it, since the next waits for it alone.
    pub(super) fn end(self, w: &mut Writer<'_>) {
        if self.is_independent.is_some() {
            w.line("griddepcontrol.wait");
        }
        w.line("ret");
    }
}
