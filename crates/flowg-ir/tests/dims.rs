//! Symbolic dimensions against plain integer arithmetic.

use fastrand::Rng;
use flowg_ir::{Bindings, Dim};

fn dim(text: &str) -> Dim {
    text.parse().unwrap()
}

/// A random expression, its fully bracketed spelling, and its value unless it divides by zero.
fn random(rng: &mut Rng, bindings: &Bindings, depth: u32) -> (Dim, String, Option<i64>) {
    if depth == 0 {
        let (name, number) = (rng.choice(["a", "b", "min"]).unwrap(), rng.i64(-6..7));
        return match rng.bool() {
            true => (Dim::symbol(name), name.into(), bindings.get(name)),
            false => (number.into(), format!("({number})"), Some(number)),
        };
    }
    let shallower = rng.u32(..depth);
    let ((a, left, x), (b, right, y)) = (random(rng, bindings, depth - 1), random(rng, bindings, shallower));
    let both = x.zip(y);
    match rng.u8(..6) {
        0 => (a + b, format!("({left} + {right})"), both.map(|(x, y)| x + y)),
        1 => (a - b, format!("({left} - {right})"), both.map(|(x, y)| x - y)),
        2 => (a * b, format!("({left} * {right})"), both.map(|(x, y)| x * y)),
        3 => (a.minimum(&b), format!("min({left}, {right})"), both.map(|(x, y)| x.min(y))),
        4 => (a.maximum(&b), format!("max({left}, {right})"), both.map(|(x, y)| x.max(y))),
        _ => {
            let value = both.filter(|(_, y)| *y != 0).map(|(x, y)| (x as f64 / y as f64).floor() as i64);
            (a.floor_div(&b), format!("({left} / {right})"), value)
        }
    }
}

#[test]
fn simplifying_and_spelling_keep_the_value() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..5000 {
        let bindings: Bindings = ["a", "b", "min"].map(|name| (name, rng.i64(-8..9))).into_iter().collect();
        let (expression, spelling, value) = random(&mut rng, &bindings, 4);
        assert_eq!(dim(&spelling), expression, "{spelling}");
        assert_eq!(dim(&expression.to_string()), expression, "{spelling}");
        assert_eq!(serde_json::from_value::<Dim>(serde_json::to_value(&expression).unwrap()).unwrap(), expression);
        if let Some(value) = value {
            assert_eq!(expression.eval(&bindings), Ok(value), "{spelling}");
            assert_eq!(expression.substitute(|name| bindings.get(name).map(Dim::from)).as_const(), Some(value));
        }
    }
}

#[test]
fn equal_expressions_have_one_form() {
    for (a, b) in [
        ("(a + b) * (a - b)", "a*a - b*b"),
        ("(64*T + 63) / 64", "T"),
        ("6*a*b / (2*b)", "3*a"),
        ("(a*b + a) / (b + 1)", "a"),
        ("max(T + 1, T)", "T + 1"),
        ("min(a, b)", "min(b, a)"),
        ("10 - 7 / 2", "7"),
        ("-7 / 2", "-4"),
    ] {
        assert_eq!(dim(a), dim(b));
    }
    assert_eq!(dim("64*T").ceil_div(&dim("32")), dim("2*T"));
    assert_eq!(dim("65").ceil_div(&dim("32")), dim("3"));
    let lowest = Dim::symbol("a") * i64::MIN + i64::MIN;
    assert_eq!(dim(&lowest.to_string()), lowest);
}

#[test]
fn overflow_and_excess_are_errors() {
    let bindings = Bindings::from_iter([("big", i64::MAX), ("zero", 0)]);
    for text in ["big + 1", "big * big", "1 / zero", "unbound"] {
        assert!(dim(text).eval(&bindings).is_err(), "{text}");
    }
    assert!(((Dim::from(i64::MAX) + 1) * dim("zero")).eval(&bindings).is_err());
    let wide: String = (0..40).map(|i| format!("(a{i} + b{i}) * ")).collect();
    for text in ["(".repeat(100_000), format!("a{}", " / b".repeat(10_000)), wide + "1", "a b".into(), "1x".into()] {
        assert!(text.parse::<Dim>().is_err());
    }
}

#[test]
fn a_lower_bound_is_never_above_the_value() {
    let bound = |text: &str| text.parse::<Dim>().unwrap().lower_bound();
    assert_eq!(["2*A*B + 3", "(A - 3) / 2 + 1", "max(A - 5, 1)", "min(A, 4)"].map(bound), [3, -1, 1, 0].map(Some));
    assert_eq!(["A - B", "min(A - B, 4)", "((A - 3) / 2) * B"].map(bound), [None; 3]);
}
