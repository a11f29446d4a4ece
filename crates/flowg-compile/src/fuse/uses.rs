//! Who takes each value of a function.

use flowg_ir::{FunctionGraph, Value};

pub(crate) struct Uses {
    users: Vec<Vec<usize>>,
    outputs: Vec<bool>,
}

impl Uses {
    pub(crate) fn of(graph: &FunctionGraph) -> Self {
        let (mut users, mut outputs) = (vec![vec![]; graph.value_count()], vec![false; graph.value_count()]);
        for (number, node) in graph.nodes().iter().enumerate() {
            node.operands().iter().for_each(|operand| users[operand.index()].push(number));
        }
        users.iter_mut().for_each(Vec::dedup);
        graph.outputs().iter().for_each(|(_, value)| outputs[value.index()] = true);
        Self { users, outputs }
    }

    /// The nodes that take `value`, in order.
    pub(crate) fn users(&self, value: Value) -> &[usize] {
        &self.users[value.index()]
    }

    pub(crate) fn is_output(&self, value: Value) -> bool {
        self.outputs[value.index()]
    }
}
