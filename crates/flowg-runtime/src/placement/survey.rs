//! What ties a graph's nodes to one another and to memory, and whether it can be cut at all.

use flowg_ir::{ConstId, FunctionGraph, Module, Node, Op, State, StateId, Value, Wire};

/// What is known of one function's values.
pub(super) struct Survey<'a> {
    pub(super) graph: &'a FunctionGraph,
    /// By node: whether it is a constant, a number or a view of one, which any part can make for itself.
    pub(super) is_free: Vec<bool>,
    /// By value: the constant that it is a view of.
    constants: Vec<Option<ConstId>>,
    /// By value: the state slot that it is a version of.
    versions: Vec<Option<StateId>>,
}

/// Whether a node means the same in a function of its own. Any operation that is not listed keeps its graph whole.
fn can_move(node: &Node, is_inner: bool) -> bool {
    use Op::*;
    let is_known = match node.op() {
        State(_) | Assign => !is_inner,
        Constant(_) | Literal(..) | DimValue(..) | Iota { .. } | Unary(_) | Binary(_) | Compare(_) | Select => true,
        Cast(_) | Bitcast(_) | Broadcast(_) | Reshape(_) | Transpose(_) | Slice { .. } | Concat { .. } | Pad { .. } => {
            true
        }
        Gather | Scatter(_) | Reduce { .. } | Scan { .. } | Sort { .. } | Sorted { .. } | MatMul { .. } => true,
        RmsNorm { .. } | Softmax | Silu | ArgMax | Rope { .. } | CachedAttention { .. } | ExpertMatMul { .. } => true,
        SelectiveScan | DeltaRule | If(_) | While { .. } | Map { .. } | Atomic(_) | Custom(_) | Fft(_) | Assert(_) => {
            true
        }
        Conv(_) | ConvTranspose(_) | Pool(_) | Resize(_) | LayerNorm(_) | GroupNorm(_) => true,
        _ => false,
    };
    let borrows = node.wires().contains(&Wire::BorrowMut);
    is_known
        && (!borrows || matches!(node.op(), Assign | Scatter(_)))
        && node.op().bodies().iter().flat_map(|body| body.nodes()).all(|node| can_move(node, true))
}

impl<'a> Survey<'a> {
    /// One for each function, or why the module must stay whole.
    pub(super) fn all(module: &'a Module) -> Result<Vec<Self>, String> {
        // These are the slots that the host reads or writes between runs, or during them.
        let is_shared =
            |name: &str| [State::METRICS, State::CONTROL, State::KEPT].iter().any(|kind| name.starts_with(kind));
        if let Some(state) = module.states().iter().find(|state| is_shared(state.name())) {
            return Err(format!("the host shares its state {:?}", state.name()));
        }
        match module.functions().iter().flat_map(FunctionGraph::nodes).find(|node| !can_move(node, false)) {
            Some(node) => Err(format!("its {} cannot be moved", node.op().name())),
            None => Ok(module.functions().iter().map(Self::of).collect()),
        }
    }

    fn of(graph: &'a FunctionGraph) -> Self {
        let values = graph.value_count();
        let mut survey = Self { graph, is_free: vec![], constants: vec![None; values], versions: vec![None; values] };
        for node in graph.nodes() {
            let (first, result) =
                (node.operands().first().copied(), node.results().first().map(|result| result.index()));
            let is_free = match node.op() {
                Op::Constant(_) | Op::Literal(..) | Op::DimValue(..) | Op::Iota { .. } => true,
                Op::Cast(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } => {
                    first.and_then(|first| graph.producer_index(first)).is_some_and(|source| survey.is_free[source])
                }
                _ => false,
            };
            survey.is_free.push(is_free);
            let Some(result) = result else { continue };
            match (node.op(), first) {
                (Op::Constant(id), _) => survey.constants[result] = Some(*id),
                (Op::State(slot), _) => survey.versions[result] = Some(*slot),
                (_, Some(first)) if is_free => survey.constants[result] = survey.constant(first),
                (_, Some(first)) if node.wires()[0] == Wire::BorrowMut => {
                    survey.versions[result] = survey.version(first)
                }
                _ => {}
            }
        }
        survey
    }

    pub(super) fn constant(&self, value: Value) -> Option<ConstId> {
        self.constants[value.index()]
    }

    pub(super) fn version(&self, value: Value) -> Option<StateId> {
        self.versions[value.index()]
    }

    /// The nodes that have to be placed, with their positions.
    pub(super) fn nodes(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Node)> {
        let is_placed = |(number, node): &(usize, &Node)| !self.is_free[*number] && !matches!(node.op(), Op::State(_));
        self.graph.nodes().iter().enumerate().filter(is_placed)
    }

    /// The placed node that computes a value, unless it is an input, is free, or lies in a state slot.
    pub(super) fn source(&self, value: Value) -> Option<usize> {
        self.graph.producer_index(value).filter(|&node| !self.is_free[node] && self.version(value).is_none())
    }

    /// The state slots that a node reads or writes.
    pub(super) fn slots(&self, node: &Node) -> impl Iterator<Item = StateId> {
        node.operands().iter().filter_map(|&operand| self.version(operand))
    }
}
