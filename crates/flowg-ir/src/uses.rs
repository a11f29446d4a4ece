//! Use lists: who takes each value of a function.

use crate::{FunctionGraph, Value};

/// The users of each value of one function.
///
/// ```
/// use flowg_ir::{Builder, DType, Module, Type, Uses};
///
/// let mut module = Module::new();
/// let mut b = Builder::new(&mut module, "main");
/// let x = b.input("x", Type::new(DType::F32, [4]));
/// let square = b.mul(x, x)?;
/// let y = b.add(square, x)?;
/// b.output("y", y);
/// let uses = Uses::of(&b.finish()?);
/// assert_eq!(uses.users(x), [0, 1]);
/// assert!(uses.has_one_user(square) && uses.is_output(y));
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Uses {
    users: Vec<Vec<usize>>,
    outputs: Vec<bool>,
}

impl Uses {
    /// Lists them, in time linear in the function's size.
    pub fn of(function: &FunctionGraph) -> Self {
        let (mut users, mut outputs) = (vec![vec![]; function.value_count()], vec![false; function.value_count()]);
        for (number, node) in function.nodes().iter().enumerate() {
            node.operands().iter().for_each(|operand| users[operand.index()].push(number));
        }
        users.iter_mut().for_each(Vec::dedup);
        function.outputs().iter().for_each(|(_, value)| outputs[value.index()] = true);
        Self { users, outputs }
    }

    /// The positions of the nodes that take a value, in order and each once.
    pub fn users(&self, value: Value) -> &[usize] {
        &self.users[value.index()]
    }

    /// Whether the function gives the value.
    pub fn is_output(&self, value: Value) -> bool {
        self.outputs[value.index()]
    }

    /// Whether a node or the function's caller takes the value.
    pub fn is_used(&self, value: Value) -> bool {
        self.is_output(value) || !self.users(value).is_empty()
    }

    /// Whether one node takes the value, and nothing else does.
    pub fn has_one_user(&self, value: Value) -> bool {
        self.users(value).len() == 1 && !self.is_output(value)
    }
}
