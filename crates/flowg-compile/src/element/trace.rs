//! Follows a map's body node by node: its branches and loops, and what it does to the arrays that elements share.

use std::rc::Rc;

use flowg_ir::{BinaryOp, Builder, Combiner, CompareOp, DType, Dim, FunctionGraph, Module, Op, Type, UnaryOp};
use foldhash::HashMap;

use super::prune::prune;
use super::writer::Writer;
use super::{Code, Register, Step, Term};

/// The most elements of an array that is computed where it stands, and of one that must be.
const EAGER: i64 = 16;
const MOST_HELD: i64 = 256;
/// The most elements that are stored without a loop.
const WRITTEN_OUT: i64 = 64;
const MOST_REGISTERS: usize = 1 << 17;
/// The longest chain of arrays that are computed where they are read.
const MOST_DEPTH: usize = 200;

pub(super) type Traced<T> = Result<T, String>;

#[derive(Clone)]
pub(super) struct Array {
    pub(super) ty: Type,
    pub(super) held: Held,
}

#[derive(Clone)]
pub(super) enum Held {
    /// In row-major order.
    Registers(Rc<[Register]>),
    Operand(usize),
    Target(usize),
    /// Its number, its depth, and what computes it.
    Formula(usize, usize, Rc<(Op, Vec<Array>)>),
}

pub(super) struct Tracer {
    pub(super) w: Writer,
    /// Where composites are decomposed.
    module: Module,
    formulas: usize,
}

/// The code of a map with operands of these types, or why it has none.
pub fn scalarize(module: &Module, map: &Op, operands: &[&Type]) -> Result<Code, String> {
    let Op::Map { shape, targets, body } = map else { return Err("it is no map".into()) };
    let (mut t, mut indices) = (Tracer { w: Writer::new(), module: module.clone(), formulas: 0 }, Vec::new());
    for (axis, len) in shape.iter().enumerate() {
        let index = *indices.push_mut(t.w.define(Term::Index(axis), DType::I32));
        t.w.below.insert(index, len.clone());
    }
    let given = operands.iter().enumerate().map(|(at, &ty)| Array {
        ty: ty.clone(),
        held: if at < *targets { Held::Target(at) } else { Held::Operand(at) },
    });
    let arguments = indices.iter().map(|&index| Array::of(Type::scalar(DType::I32), vec![index])).chain(given);
    for (result, array) in t.call(body, arguments.collect())?.iter().enumerate().skip(*targets) {
        t.each(array.ty.shape(), &mut |t, at| {
            let value = t.element(array, at)?;
            t.w.push(Step::Update { result, at: [&indices, at].concat(), value, how: Combiner::Replace });
            Ok(())
        })?;
    }
    let mut code = t.w.finish();
    prune(&mut code);
    Ok(code)
}

impl Array {
    pub(super) fn of(ty: Type, registers: Vec<Register>) -> Self {
        Self { ty, held: Held::Registers(registers.into()) }
    }

    fn is_target(&self) -> bool {
        matches!(self.held, Held::Target(_))
    }
}

fn is_small(shape: &[Dim], most: i64) -> bool {
    shape.iter().product::<Dim>().as_const().is_some_and(|count| count <= most)
}

impl Tracer {
    pub(super) fn check_size(&self) -> Traced<()> {
        let fits = self.w.types.len() <= MOST_REGISTERS;
        fits.then_some(()).ok_or_else(|| format!("an element of a map takes more than {MOST_REGISTERS} operations"))
    }

    /// Runs `visit` for each count below `len`: written out if they are few, and else in a loop.
    pub(super) fn count(&mut self, len: &Dim, visit: &mut dyn FnMut(&mut Self, Register) -> Traced<()>) -> Traced<()> {
        if let Some(len @ ..=EAGER) = len.as_const() {
            return (0..len).try_for_each(|index| {
                let index = self.w.size(index);
                visit(self, index)
            });
        }
        let (first, end) = (self.w.size(0), self.w.size(len));
        let any = self.w.compare(CompareOp::Lt, first, end);
        let (counter, again) = (self.w.variable(first), self.w.variable(any));
        self.w.open();
        let index = self.w.get(counter);
        self.w.below.insert(index, len.clone());
        visit(self, index)?;
        let next = self.w.with(BinaryOp::Add, index, 1);
        let more = self.w.compare(CompareOp::Lt, next, end);
        [Step::Set(counter, next), Step::Set(again, more)].into_iter().for_each(|step| self.w.push(step));
        let iteration = self.w.close();
        self.w.push(Step::While(again, iteration));
        Ok(())
    }

    fn each(&mut self, shape: &[Dim], visit: &mut dyn FnMut(&mut Self, &[Register]) -> Traced<()>) -> Traced<()> {
        let Some((len, inner)) = shape.split_first().filter(|_| !is_small(shape, WRITTEN_OUT)) else {
            return self.places(&Type::new(DType::I32, shape))?.iter().try_for_each(|at| visit(self, at));
        };
        self.count(len, &mut |t, index| t.each(inner, &mut |t, at| visit(t, &[&[index], at].concat())))
    }

    pub(super) fn when(&mut self, condition: Register, run: impl FnOnce(&mut Self) -> Traced<()>) -> Traced<()> {
        if let Some(holds) = self.w.number(condition) {
            return if holds == 0 { Ok(()) } else { run(self) };
        }
        self.w.open();
        run(self)?;
        let steps = self.w.close();
        self.w.push(Step::If(condition, steps));
        Ok(())
    }

    /// The coordinates of each element of an array that has to lie in registers.
    pub(super) fn places(&mut self, ty: &Type) -> Traced<Vec<Vec<Register>>> {
        let Some(count @ ..=MOST_HELD) = ty.elements().as_const() else {
            return Err(format!("an element of a map keeps arrays of up to {MOST_HELD} numbers, not {ty}"));
        };
        let place = |position| {
            let flat = self.w.size(position);
            self.w.unflatten(ty.shape(), flat)
        };
        Ok((0..count).map(place).collect())
    }

    pub(super) fn registers(&mut self, array: &Array) -> Traced<Vec<Register>> {
        self.places(&array.ty)?.iter().map(|at| self.element(array, at)).collect()
    }

    fn call(&mut self, graph: &FunctionGraph, arguments: Vec<Array>) -> Traced<Vec<Array>> {
        let mut arrays: HashMap<_, _> = graph.inputs().iter().map(|(_, input)| *input).zip(arguments).collect();
        for (node, _) in graph.nodes().iter().zip(graph.live_nodes()).filter(|(_, is_live)| *is_live) {
            let operands = node.operands().iter().map(|operand| arrays[operand].clone()).collect();
            let types = node.results().iter().map(|&result| graph.ty(result).clone()).collect();
            arrays.extend(node.results().iter().copied().zip(self.node(node.op(), operands, types)?));
        }
        Ok(graph.outputs().iter().map(|(_, output)| arrays[output].clone()).collect())
    }

    fn node(&mut self, op: &Op, x: Vec<Array>, mut types: Vec<Type>) -> Traced<Vec<Array>> {
        match (op, x.first().map(|first| &first.held)) {
            (Op::If(branches), _) => self.branch([&branches[0], &branches[1]], &x, &types),
            (Op::While { body, .. }, _) => self.repeat(body, &x),
            (&Op::Scatter(how), Some(&Held::Target(result))) => {
                self.each(x[1].ty.shape(), &mut |t, from| {
                    let ((at, is_inside), value) = (t.destination(&x, from)?, t.element(&x[1], from)?);
                    t.when(is_inside, |t| {
                        t.w.push(Step::Update { result, at, value, how });
                        Ok(())
                    })
                })?;
                Ok(x[..1].to_vec())
            }
            (&Op::Atomic(op), Some(&Held::Target(result))) => {
                let mut values = x[1..].iter().map(|x| self.element(x, &[])).collect::<Traced<Vec<_>>>()?;
                let indices = values.split_off(op.values());
                let at = indices.into_iter().zip(x[0].ty.shape()).map(|(i, len)| self.w.clamp(i, len)).collect();
                let former = self.w.register(x[0].ty.dtype());
                self.w.push(Step::Atomic { former, op, result, at, values });
                Ok(vec![x[0].clone(), Array::of(types.swap_remove(1), vec![former])])
            }
            (&Op::Scatter(how), _) => Ok(vec![self.scatter(how, &x)?]),
            (&Op::Scan { op, axis }, _) => Ok(vec![self.scan(op, axis, &x[0])?]),
            (&Op::Sort { axis, descending }, _) => self.sort(axis, descending, &x[0]),
            _ if op.is_primitive() => {
                let depth = |x: &Array| if let Held::Formula(_, depth, _) = x.held { depth } else { 0 };
                let (ty, depth) = (types.swap_remove(0), 1 + x.iter().map(depth).max().unwrap_or(0));
                // What a target holds now may be gone when the elements are read.
                let is_due = is_small(ty.shape(), EAGER) || x.iter().any(Array::is_target) || depth > MOST_DEPTH;
                self.formulas += 1;
                let array = Array { ty, held: Held::Formula(self.formulas, depth, Rc::new((op.clone(), x))) };
                Ok(vec![if is_due { Array::of(array.ty.clone(), self.registers(&array)?) } else { array }])
            }
            _ => {
                let mut b = Builder::new(&mut self.module, "");
                let inputs: Vec<_> = x.iter().map(|x| b.input("", x.ty.clone())).collect();
                let results = b.decompose(op, &inputs).map_err(|error| error.cause().to_owned())?;
                results.into_iter().for_each(|result| b.output("", result));
                let graph = b.graph().clone();
                self.call(&graph, x)
            }
        }
    }

    /// Where in a scatter's target the update at `from` goes, and whether that is inside it.
    pub(super) fn destination(&mut self, x: &[Array], from: &[Register]) -> Traced<(Vec<Register>, Register)> {
        let ((which, rest), mut at) = (from.split_at(x[2].ty.rank()), Vec::new());
        let mut is_inside = self.w.literal(1, DType::Bool);
        for (indices, len) in x[2..].iter().zip(x[0].ty.shape()) {
            let index = self.element(indices, which)?;
            let [index, fits] = self.w.locate(index, len);
            at.push(index);
            is_inside = self.w.binary(BinaryOp::And, is_inside, fits);
        }
        Ok(([&at, rest].concat(), is_inside))
    }

    /// The variables that carry an array, unless it is a target.
    fn variables(&mut self, first: &Array) -> Traced<Vec<Register>> {
        let registers = if first.is_target() { vec![] } else { self.registers(first)? };
        Ok(registers.into_iter().map(|register| self.w.variable(register)).collect())
    }

    /// All values are computed before any variable changes.
    fn set(&mut self, variables: &[Vec<Register>], arrays: &[Array]) -> Traced<()> {
        let mut steps = Vec::new();
        for (variables, array) in variables.iter().zip(arrays).filter(|(_, array)| !array.is_target()) {
            steps.extend(variables.iter().zip(self.registers(array)?).map(|(&variable, x)| Step::Set(variable, x)));
        }
        steps.into_iter().for_each(|step| self.w.push(step));
        Ok(())
    }

    fn get(&mut self, variables: &[Vec<Register>], like: &[Array]) -> Vec<Array> {
        let get = |(variables, like): (&Vec<_>, &Array)| match like.held {
            Held::Target(_) => like.clone(),
            _ => Array::of(like.ty.clone(), variables.iter().map(|&variable| self.w.get(variable)).collect()),
        };
        variables.iter().zip(like).map(get).collect()
    }

    fn branch(&mut self, branches: [&FunctionGraph; 2], x: &[Array], types: &[Type]) -> Traced<Vec<Array>> {
        let holds = self.element(&x[0], &[])?;
        // Only the branches tell which results are targets, so the variables are declared after the first is traced.
        self.w.open();
        let results = self.call(branches[0], x[1..].to_vec())?;
        let mut variables = Vec::new();
        for (result, ty) in results.iter().zip(types) {
            let count = if result.is_target() { 0 } else { self.places(ty)?.len() };
            variables.push((0..count).map(|_| self.w.register(ty.dtype())).collect::<Vec<_>>());
        }
        self.set(&variables, &results)?;
        let then = self.w.close();
        for &variable in variables.iter().flatten() {
            let zero = self.w.literal(0, self.w.types[variable.0]);
            self.w.push(Step::Let(variable, Term::Variable(zero)));
        }
        self.w.push(Step::If(holds, then));
        let fails = self.w.apply(Op::Unary(UnaryOp::Not), &[holds], DType::Bool);
        self.when(fails, |t| t.call(branches[1], x[1..].to_vec()).and_then(|others| t.set(&variables, &others)))?;
        Ok(self.get(&variables, &results))
    }

    fn repeat(&mut self, body: &FunctionGraph, x: &[Array]) -> Traced<Vec<Array>> {
        let (carried, fixed) = x.split_at(body.outputs().len());
        let variables = carried.iter().map(|first| self.variables(first)).collect::<Traced<Vec<_>>>()?;
        self.w.open();
        let arguments = [self.get(&variables[1..], &carried[1..]), fixed.to_vec()].concat();
        self.call(body, arguments).and_then(|next| self.set(&variables, &next))?;
        let iteration = self.w.close();
        self.w.push(Step::While(variables[0][0], iteration));
        Ok(self.get(&variables[1..], &carried[1..]))
    }
}
