//! Sizes and conditions on them, which come as SymPy's `srepr` or as Python.

use flowg_ir::Dim;

const MAX_NESTING: usize = 48;

/// What a piece of text stands for.
enum Term {
    Size(Dim),
    /// A number that is not whole. It combines only with constants.
    Real(f64),
    /// A symbolic size times such a number. It can only be rounded down.
    Scaled(Dim, f64),
    /// Holds where none of these is negative.
    Condition(Vec<Dim>),
}

impl Term {
    fn of(number: f64) -> Self {
        let is_whole = number.fract() == 0.0 && number.abs() < (1u64 << f64::MANTISSA_DIGITS) as f64;
        if is_whole { Self::Size((number as i64).into()) } else { Self::Real(number) }
    }

    fn number(&self) -> Option<f64> {
        match self {
            Self::Size(dim) => dim.as_const().map(|whole| whole as f64),
            Self::Real(number) => Some(*number),
            Self::Scaled(..) | Self::Condition(_) => None,
        }
    }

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
    &[("&", "BitwiseFn_bitwise_and")],
    &[("+", "Add"), ("-", "-")],
    &[("*", "Mul"), ("//", "FloorDiv"), ("/", "IntTrueDiv"), ("%", "Mod")],
    &[("**", "Pow")],
];

/// Functions that leave a whole number as it is.
const CONVERSIONS: &[(&[&str], Conversion)] = &[
    (&["", "Integer", "Identity", "ToFloat", "torch.sym_float"], |x| x),
    (&["TruncToInt", "math.trunc"], f64::trunc),
    (&["FloorToInt", "floor", "math.floor"], f64::floor),
    (&["CeilToInt", "ceiling", "math.ceil"], f64::ceil),
    (&["RoundToInt", "round"], f64::round_ties_even),
];

type Conversion = fn(f64) -> f64;

/// A function of constants, in Python's floating point.
fn compute(function: &str, numbers: &[f64]) -> Option<Term> {
    let truth = |holds: bool| Some(Term::Condition(vec![(i64::from(holds) - 1).into()]));
    Some(Term::of(match (function, numbers) {
        ("Add", _) => numbers.iter().sum(),
        ("Mul", _) => numbers.iter().product(),
        ("-", [a, b]) => a - b,
        ("IntTrueDiv" | "FloatTrueDiv" | "Rational", [a, b]) => a / b,
        ("Pow" | "PowByNatural" | "FloatPow", [a, b]) => a.powf(*b),
        ("OpaqueUnaryFn_sqrt" | "math.sqrt" | "torch._sym_sqrt", [a]) => a.sqrt(),
        ("Abs" | "abs", [a]) => a.abs(),
        ("BitwiseFn_bitwise_and", [a, b]) => (*a as i64 & *b as i64) as f64,
        ("Max" | "max", _) => numbers.iter().copied().reduce(f64::max)?,
        ("Min" | "min", _) => numbers.iter().copied().reduce(f64::min)?,
        ("Equality", [a, b]) => return truth(a == b),
        ("Unequality", [a, b]) => return truth(a != b),
        ("LessThan", [a, b]) | ("GreaterThan", [b, a]) => return truth(a <= b),
        ("StrictLessThan", [a, b]) | ("StrictGreaterThan", [b, a]) => return truth(a < b),
        _ => return None,
    }))
}

fn apply(function: &str, arguments: Vec<Term>) -> Option<Term> {
    if let "And" | "Or" | "Not" = function {
        let margins = arguments.into_iter().map(Term::margin).collect::<Option<Vec<_>>>()?;
        return Some(Term::Condition(match function {
            "And" => margins,
            "Or" => vec![margins.into_iter().reduce(|a, b| a.maximum(&b))?],
            _ => vec![margins.first()? * -1 - 1],
        }));
    }
    if let Some((_, convert)) = CONVERSIONS.iter().find(|(names, _)| names.contains(&function)) {
        let [only] = <[Term; 1]>::try_from(arguments).ok()?;
        return Some(if let Term::Real(number) = only { Term::of(convert(number)) } else { only });
    }
    let numbers = arguments.iter().map(Term::number).collect::<Option<Vec<_>>>();
    let sizes = arguments.into_iter().map(Term::size).collect::<Option<Vec<_>>>();
    sizes.and_then(|sizes| combine(function, sizes)).or_else(|| compute(function, &numbers?))
}

/// A function of sizes that may be symbolic.
fn combine(function: &str, sizes: Vec<Dim>) -> Option<Term> {
    Some(match (function, &sizes[..]) {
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

/// A size times a float, rounded down, if that is an expression.
type Scale<'a> = &'a dyn Fn(&Dim, f64) -> Option<Dim>;

struct Parser<'a> {
    rest: &'a str,
    lookup: Lookup<'a>,
    scale: Scale<'a>,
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

    fn apply(&self, function: &str, arguments: Vec<Term>) -> Option<Term> {
        match (function, &arguments[..]) {
            ("Mul", [Term::Size(size), Term::Real(factor)] | [Term::Real(factor), Term::Size(size)])
                if size.as_const().is_none() =>
            {
                Some(Term::Scaled(size.clone(), *factor))
            }
            ("TruncToInt" | "math.trunc" | "FloorToInt" | "floor" | "math.floor", [Term::Scaled(size, factor)]) => {
                (self.scale)(size, *factor).map(Term::Size)
            }
            (name, [Term::Scaled(..)]) if !name.is_empty() => None,
            _ => apply(function, arguments),
        }
    }

    fn term(&mut self, level: usize, depth: usize) -> Option<Term> {
        let Some(operators) = LEVELS.get(level) else { return self.atom(depth) };
        let mut left = self.term(level + 1, depth)?;
        while let Some((_, function)) = operators.iter().find(|(token, _)| self.eat(token)) {
            let right = self.term(level + 1, depth)?;
            left = self.apply(function, vec![left, right])?;
        }
        Some(left)
    }

    fn atom(&mut self, depth: usize) -> Option<Term> {
        let depth = Some(depth + 1).filter(|&depth| depth <= MAX_NESTING)?;
        if self.eat("-") {
            return apply("Mul", vec![Term::of(-1.0), self.term(LEVELS.len() - 1, depth)?]);
        } else if self.eat("Float('") {
            let number = self.until("'")?.parse().ok()?;
            return self.until(")").map(|_| Term::of(number));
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
        let is_number = rest.starts_with(|c: char| c.is_ascii_digit());
        let is_part = |&(at, c): &(usize, char)| match c {
            '+' | '-' => is_number && rest[..at].ends_with('e'),
            _ => c.is_ascii_alphanumeric() || c == '.' || c == '_',
        };
        (word, self.rest) = rest.split_at(rest.char_indices().take_while(is_part).count());
        if let Ok(number) = word.parse::<i64>() {
            return Some(Term::Size(number.into()));
        } else if is_number {
            return word.parse().ok().map(Term::of);
        }
        self.eat("(").then_some(())?;
        let mut arguments = vec![self.term(0, depth)?];
        while !self.eat(")") {
            self.eat(",").then_some(())?;
            arguments.push(self.term(0, depth)?);
        }
        self.apply(word, arguments)
    }
}

fn parse<'a>(text: &'a str, lookup: Lookup<'a>, scale: Scale<'a>) -> Option<Term> {
    let mut parser = Parser { rest: text, lookup, scale };
    parser.term(0, 0).filter(|_| parser.rest.trim().is_empty())
}

/// The names of SymPy's symbols in a text.
pub(super) fn symbols(text: &str) -> impl Iterator<Item = &str> {
    text.split("Symbol('").skip(1).filter_map(|rest| Some(rest.split_once('\'')?.0))
}

/// A size, unless it joins a symbol with a fraction, or has a name that `lookup` does not know.
pub(super) fn size(text: &str, mut lookup: impl FnMut(&str) -> Option<Dim>) -> Option<Dim> {
    parse(text, &mut lookup, &|_, _| None)?.size()
}

/// What must not be negative for a condition to hold.
pub(super) fn condition(text: &str, mut lookup: impl FnMut(&str) -> Option<Dim>, scale: Scale<'_>) -> Option<Vec<Dim>> {
    if let Term::Condition(all) = parse(text, &mut lookup, scale)? { Some(all) } else { None }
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
        assert_eq!(value("TruncToInt(Mul(Float('0.5', precision=53), ToFloat(S)))"), Some(3));
        assert_eq!(value("math.ceil(S / 4) + round(2.5) + (S & 5) + 2 ** 10 + -2 ** 2"), Some(1029));
        // The product is 28.999999999999996.
        assert_eq!(value("math.trunc(0.29*torch.sym_float(100))"), Some(28));
        assert_eq!(value("S / 2"), None);
        assert_eq!(value(&"(".repeat(100_000)), None);
        let holds =
            |text: &str| condition(text, seven, &|_, _| None).unwrap().iter().all(|dim| dim.as_const() >= Some(0));
        assert!(holds("(L['boxes'][0].size()[1] % 2) == 1 and (3 < 2 or 4 != 5)"));
        assert!(!holds("L['boxes'][0].size()[1] > 7"));
        assert!(holds("(L['boxes'][0].size()[1] / 4) > 1.5 and 1e-05*7 < 1.0") && !holds("(6 / 4) > 1.5"));
    }
}
