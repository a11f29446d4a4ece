//! Gives the registers of a map's code their slots, and its arrays their places.

use std::collections::HashMap;

use flowg_compile::element::{Code, Register, Step, Term};
use flowg_ir::{Combiner, DType, Node, Op, Scalar};

use super::Preparer;
use crate::expr::{Expr, Function, Kind, strides};
use crate::memory::Place;
use crate::phases::Cut;
use crate::phases::each::{Access, Each, Instruction, LANES, LISTS, Slot};

/// The fewest elements that are worth a task.
const LEAST_LANES: usize = 64;

/// Registers of indices, each with its stride.
type Coordinates = Vec<(Register, u32)>;

struct Assembler<'a, 'p> {
    p: &'a mut Preparer<'p>,
    node: &'a Node,
    code: &'a Code,
    shape: Vec<usize>,
    targets: usize,
    slots: HashMap<Register, Slot>,
    constants: Vec<(Slot, u64)>,
    count: usize,
    free: Vec<usize>,
    places: HashMap<usize, Place>,
    /// The coordinates whose positions each list has, and the list to fill next.
    lists: ([Option<Coordinates>; LISTS], usize),
}

impl Preparer<'_> {
    pub(super) fn each(&mut self, node: &Node, code: &Code) {
        let Op::Map { shape, targets, .. } = node.op() else { unreachable!("the anchor is a map") };
        let shape: Vec<_> = shape.iter().map(|len| self.eval(len) as usize).collect();
        let (elements, (slots, constants, free, places)) = (shape.iter().product::<usize>(), Default::default());
        if elements == 0 {
            return;
        }
        // One task takes all the updates whose order shows in the results.
        let mut is_ordered = false;
        Step::walk(&code.steps, &mut |step| {
            is_ordered |= match *step {
                Step::Update { how: Combiner::Add | Combiner::Mul, value, .. } => code.types[value.0].is_float(),
                _ => matches!(step, Step::Atomic { .. } | Step::Let(_, Term::Peek(..))),
            }
        });
        let share = elements.div_ceil(8 * self.setting.threads);
        let share =
            if is_ordered { elements } else { share.next_multiple_of(if share > LANES { LANES } else { LEAST_LANES }) };
        let mut a = Assembler {
            p: self,
            node,
            code,
            shape,
            targets: *targets,
            slots,
            constants,
            count: 0,
            free,
            places,
            lists: Default::default(),
        };
        a.constant(DType::Bool, true.into());
        let code = a.steps(&code.steps);
        let (constants, slots) = (a.constants, a.count);
        self.push(Each { code, constants, slots, elements: Cut::by(elements, share), targets: Default::default() });
    }
}

impl Assembler<'_, '_> {
    fn unused(&mut self, dtype: DType) -> Slot {
        self.count += 1;
        Slot { number: self.count - 1, dtype }
    }

    fn constant(&mut self, dtype: DType, value: Scalar) -> Slot {
        let Kind::Constant(bits) = *Expr::constant(dtype, 1, value).kind else { unreachable!("it was made so") };
        let known = self.constants.iter().find(|&&(slot, known)| slot.dtype == dtype && known == bits).map(|x| x.0);
        known.unwrap_or_else(|| {
            let slot = self.unused(dtype);
            self.constants.push_mut((slot, bits)).0
        })
    }

    fn slot(&mut self, dtype: DType) -> Slot {
        self.free.pop().map_or_else(|| self.unused(dtype), |number| Slot { number, dtype })
    }

    fn define(&mut self, register: Register) -> Slot {
        let slot = self.slot(self.code.types[register.0]);
        self.slots.insert(register, slot);
        slot
    }

    fn all(&self, registers: &[Register]) -> Vec<Slot> {
        registers.iter().map(|register| self.slots[register]).collect()
    }

    fn access(&mut self, place: Place, shape: &[usize], at: &[Register], is_shared: bool) -> Access {
        let (mut offset, mut varying) = (0u32, Vec::new());
        for (&index, stride) in at.iter().zip(strides(shape)) {
            match self.constants.iter().find(|(slot, _)| slot.number == self.slots[&index].number) {
                Some(&(_, bits)) => offset = offset.wrapping_add((bits as u32).wrapping_mul(stride as u32)),
                None => varying.push((index, stride as u32)),
            }
        }
        let (lists, next) = &mut self.lists;
        if let Some(list) = lists.iter().position(|known| known.as_ref() == Some(&varying)) {
            return Access { place, list, at: None, offset, is_shared };
        }
        let list = std::mem::replace(next, (*next + 1) % LISTS);
        let at = lists[list].insert(varying).iter().map(|(index, stride)| (self.slots[index], *stride)).collect();
        Access { place, list, at: Some(at), offset, is_shared }
    }

    fn result(&mut self, number: usize, at: &[Register]) -> Access {
        let result = self.node.results()[number];
        let place = self.p.place(result).expect("a map's results have buffers");
        self.access(place, &self.p.shape(result), at, number < self.targets)
    }

    fn operand(&mut self, number: usize, at: &[Register]) -> Access {
        let (p, operand) = (&mut *self.p, self.node.operands()[number]);
        let place = *self.places.entry(number).or_insert_with(|| match p.value(operand) {
            expr if let Kind::Memory(place) = *expr.kind => place,
            expr => p.stage(&expr),
        });
        self.access(place, &self.p.shape(operand), at, false)
    }

    fn term(&mut self, register: Register, term: &Term) -> Option<Instruction> {
        let constant = match term {
            Term::Literal(value) => Some(*value),
            Term::Size(dim) => Some(self.p.eval(dim).into()),
            _ => None,
        };
        if let Some(value) = constant {
            let slot = self.constant(self.code.types[register.0], value);
            self.slots.insert(register, slot);
            return None;
        }
        let out = self.define(register);
        Some(match term {
            Term::Index(axis) => {
                Instruction::Index { out, stride: strides(&self.shape)[*axis] as usize, len: self.shape[*axis] }
            }
            Term::Apply(op, operands) => {
                Instruction::Apply { out, function: Function::of(op), operands: self.all(operands) }
            }
            Term::Load(operand, at) => Instruction::Load(out, self.operand(*operand, at)),
            Term::Peek(target, at) => Instruction::Load(out, self.result(*target, at)),
            Term::Variable(from) | Term::Get(from) => Instruction::Copy { out, from: self.slots[from] },
            Term::Literal(_) | Term::Size(_) => unreachable!("constants take no instruction"),
        })
    }

    /// A slot is free again after the last of these steps that has a use of it anywhere inside.
    fn steps(&mut self, steps: &[Step]) -> Vec<Instruction> {
        let is_constant = |step: &Step| matches!(step, Step::Let(_, Term::Literal(_) | Term::Size(_)));
        let (mut last, mut ending, mut code) = (HashMap::new(), vec![vec![]; steps.len()], Vec::new());
        for (at, step) in steps.iter().enumerate() {
            last.extend(step.defines().map(|register| (register, at)));
            Step::walk(&steps[at..=at], &mut |step| {
                last.extend(step.uses().into_iter().map(|register| (register, at)))
            });
        }
        for register in steps.iter().filter(|step| !is_constant(step)).filter_map(Step::defines) {
            ending[last[&register]].push(register);
        }
        for (step, ending) in steps.iter().zip(ending) {
            code.extend(match step {
                Step::Let(register, term) => self.term(*register, term),
                Step::Set(variable, value) => {
                    Some(Instruction::Set { out: self.slots[variable], from: self.slots[value] })
                }
                Step::If(condition, inner) | Step::While(condition, inner) => {
                    let (condition, mask) = (self.slots[condition], self.slot(DType::Bool));
                    // That code may run again or not at all, so it shares no list with what is around it.
                    self.lists = Default::default();
                    let (code, repeats) = (self.steps(inner), matches!(step, Step::While(..)));
                    self.lists = Default::default();
                    self.free.push(mask.number);
                    Some(Instruction::Within { condition, mask, repeats, code })
                }
                Step::Update { result, at, value, how } => Some(Instruction::Update {
                    to: self.result(*result, at),
                    value: self.slots[value],
                    combine: how.step(),
                }),
                Step::Atomic { former, op, result, at, values } => {
                    let (to, values) = (self.result(*result, at), self.all(values));
                    Some(Instruction::Atomic { to, op: *op, values, former: self.define(*former) })
                }
            });
            self.free.extend(ending.iter().map(|register| self.slots[register].number));
        }
        code
    }
}
