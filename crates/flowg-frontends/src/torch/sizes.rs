//! Sizes and conditions on them, which come as SymPy's `srepr` or as Python.

use flowg_ir::Dim;

const MAX_NESTING: usize = 48;

/// What a piece of text stands for.
enum Term {
    Size(Dim),
    /// Holds where none of these is negative.
    Condition(Vec<Dim>),
}

impl Term {
    fn size(self) -> Option<Dim> {
        if let Self::Size(dim) = self { Some(dim) } else { None }
    }

    /// What is zero or more just where the condition holds.
    fn margin(self) -> Option<Dim> {
        if let Self::Condition(all) = self { all.into_iter().reduce(|a, b| a.minimum(&b)) } else { None }
    }
}

/// Python's operators, from the loosest binding to the tightest, and what SymPy calls them.
const LEVELS: &[&[(&str, &str)]] = &[
    &[("or", "Or")],
    &[("and", "And")],
    &[
        ("==", "Equality"),
        ("!=", "Unequality"),
        ("<=", "LessThan"),
        (">=", "GreaterThan"),
        ("<", "StrictLessThan"),
        (">", "StrictGreaterThan"),
    ],
    &[("+", "Add"), ("-", "-")],
    &[("*", "Mul"), ("//", "FloorDiv"), ("%", "Mod")],
];

fn apply(function: &str, arguments: Vec<Term>) -> Option<Term> {
    if let "And" | "Or" | "Not" = function {
        let margins = arguments.into_iter().map(Term::margin).collect::<Option<Vec<_>>>()?;
        return Some(Term::Condition(match function {
            "And" => margins,
            "Or" => vec![margins.into_iter().reduce(|a, b| a.maximum(&b))?],
            _ => vec![margins.first()? * -1 - 1],
        }));
    }
    let sizes = arguments.into_iter().map(Term::size).collect::<Option<Vec<_>>>()?;
    Some(match (function, &sizes[..]) {
        ("Integer" | "Identity" | "", [only]) => Term::Size(only.clone()),
        ("Add", _) => Term::Size(sizes.iter().sum()),
        ("Mul", _) => Term::Size(sizes.iter().product()),
        ("-", [a, b]) => Term::Size(a - b),
        ("FloorDiv" | "CleanDiv", [a, b]) => Term::Size(a.floor_div(b)),
        ("CeilDiv", [a, b]) => Term::Size(a.ceil_div(b)),
        ("Mod" | "PythonMod", [a, b]) => Term::Size(a - a.floor_div(b) * b),
        ("Pow" | "PowByNatural", [a, b]) => {
            Term::Size((0..b.as_const().filter(|power| (0..=8).contains(power))?).map(|_| a).product())
        }
        ("Max" | "max", _) => Term::Size(sizes.into_iter().reduce(|a, b| a.maximum(&b))?),
        ("Min" | "min", _) => Term::Size(sizes.into_iter().reduce(|a, b| a.minimum(&b))?),
        ("Equality", [a, b]) => Term::Condition(vec![a - b, b - a]),
        // PyTorch asks this to choose strides and broadcasts, and no lowering depends on the answer.
        ("Unequality", [a, b]) if [a, b].contains(&&1.into()) => Term::Condition(vec![0.into()]),
        ("Unequality", [a, b]) => Term::Condition(vec![(a - b).maximum(&(b - a)) - 1]),
        ("LessThan", [a, b]) | ("GreaterThan", [b, a]) => Term::Condition(vec![b - a]),
        ("StrictLessThan", [a, b]) | ("StrictGreaterThan", [b, a]) => Term::Condition(vec![b - a - 1]),
        _ => return None,
    })
}

/// The size that a symbol stands for, or `INPUT.AXIS`.
type Lookup<'a> = &'a mut dyn FnMut(&str) -> Option<Dim>;

struct Parser<'a> {
    rest: &'a str,
    lookup: Lookup<'a>,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(taken)
    }

    fn term(&mut self, level: usize, depth: usize) -> Option<Term> {
        let Some(operators) = LEVELS.get(level) else { return self.atom(depth) };
        let mut left = self.term(level + 1, depth)?;
        while let Some((_, function)) = operators.iter().find(|(token, _)| self.eat(token)) {
            left = apply(function, vec![left, self.term(level + 1, depth)?])?;
        }
        Some(left)
    }

    fn atom(&mut self, depth: usize) -> Option<Term> {
        let depth = Some(depth + 1).filter(|&depth| depth <= MAX_NESTING)?;
        if self.eat("-") {
            return Some(Term::Size(self.atom(depth)?.size()? * -1));
        } else if self.eat("Symbol('") {
            let name = self.until("'")?;
            self.until(")")?;
            return (self.lookup)(name).map(Term::Size);
        } else if self.eat("L[") {
            // `L['boxes'][0]` is the input `boxes_0`.
            let path = self.until(".size()[")?.split(|c: char| !c.is_alphanumeric() && c != '_');
            let input = path.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_").to_lowercase();
            let axis = self.until("]")?;
            return (self.lookup)(&format!("{input}.{axis}")).map(Term::Size);
        }
        let rest = self.rest.trim_start();
        let word;
        (word, self.rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(rest.len()));
        if let Ok(number) = word.parse::<i64>() {
            return Some(Term::Size(number.into()));
        }
        self.eat("(").then_some(())?;
        let mut arguments = vec![self.term(0, depth)?];
        while !self.eat(")") {
            self.eat(",").then_some(())?;
            arguments.push(self.term(0, depth)?);
        }
        if word.is_empty() && arguments.len() == 1 { arguments.pop() } else { apply(word, arguments) }
    }
}

fn parse<'a>(text: &'a str, lookup: Lookup<'a>) -> Option<Term> {
    let mut parser = Parser { rest: text, lookup };
    parser.term(0, 0).filter(|_| parser.rest.trim().is_empty())
}

/// A size, unless it has a part that is no integer or that `lookup` does not know.
pub(super) fn size(text: &str, mut lookup: impl FnMut(&str) -> Option<Dim>) -> Option<Dim> {
    parse(text, &mut lookup)?.size()
}

/// What must not be negative for a condition to hold, on the same terms.
pub(super) fn condition(text: &str, mut lookup: impl FnMut(&str) -> Option<Dim>) -> Option<Vec<Dim>> {
    if let Term::Condition(all) = parse(text, &mut lookup)? { Some(all) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_spellings_give_pythons_values() {
        let seven = |name: &str| ["s1", "boxes_0.1"].contains(&name).then(|| Dim::from(7));
        let symbol = "Symbol('s1', positive=True, integer=True)";
        let value = |text: &str| size(&text.replace('S', symbol), seven).map(|dim| dim.as_const().unwrap());
        assert_eq!(value("Add(FloorDiv(Add(S, Integer(-10)), Integer(2)), Integer(1))"), Some(-1));
        assert_eq!(value("Max(Integer(1), Mod(Pow(S, Integer(2)), Integer(5)))"), Some(4));
        assert_eq!(value("2 - 1 + ((-1) + L['boxes'][0].size()[1]) // 2*3"), Some(10));
        assert_eq!(value("TruncToInt(S)"), None);
        assert_eq!(value(&"(".repeat(100_000)), None);
        let holds = |text: &str| condition(text, seven).unwrap().iter().all(|dim| dim.as_const() >= Some(0));
        assert!(holds("(L['boxes'][0].size()[1] % 2) == 1 and (3 < 2 or 4 != 5)"));
        assert!(!holds("L['boxes'][0].size()[1] > 7"));
    }
}
