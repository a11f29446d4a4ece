//! The general passes, patterns and effects, on functions in the text form.

use flowg_ir::passes::{Exposed, FoldConstants, Pass, PassManager, cse, dce, expose_effects, from_fn};
use flowg_ir::{Bindings, Interpreter, Module, Pattern, Rule, Tensor, UnaryOp, rewrite};

fn module(nodes: &str) -> Module {
    Module::from_text(&format!(r#"flowg 1 function "main" {{ %x = input "x" : f32[] {nodes} output "y" %y }}"#))
        .unwrap()
}

/// The names of the nodes that a pass leaves.
fn after(pass: impl Pass, nodes: &str) -> String {
    let mut module = module(nodes);
    PassManager::new().with(pass).run(&mut module).unwrap();
    Vec::from_iter(module.functions()[0].nodes().iter().map(|node| node.op().name())).join(" ")
}

#[test]
fn dce_keeps_assertions() {
    let nodes = r#"%dead = exp(%x) %same = eq(%x, %x) %held = assert(%same) "it is NaN" %y = neg(%x)"#;
    assert_eq!(after(from_fn("dce", dce), nodes), "eq assert neg");
}

#[test]
fn cse_follows_what_it_has_merged() {
    let nodes = "%a = exp(%x) %b = exp(%x) %c = neg(%a) %d = neg(%b) %y = sub(%c, %d)";
    assert_eq!(after(from_fn("cse", cse), nodes), "exp neg sub");
}

#[test]
fn entropy_is_not_folded() {
    let nodes = "%bits = entropy() %one = literal() u32 1 %two = add(%one, %one) %y = mul(%bits, %two)";
    assert_eq!(after(FoldConstants::new(), nodes), "entropy literal mul");
}

#[test]
fn a_rule_leaves_a_match_whose_middle_is_used_again() {
    let rule =
        || Rule::new("silu", Pattern::capture(0) * Pattern::capture(0).unary(UnaryOp::Sigmoid), |b, x| b.silu(x[0]));
    assert_eq!(after(rule(), "%g = sigmoid(%x) %y = mul(%g, %x)"), "silu");
    assert_eq!(after(rule(), "%g = sigmoid(%x) %s = mul(%g, %x) %y = add(%s, %g)"), "sigmoid mul add");
    assert_eq!(after(rule(), "%n = neg(%x) %g = sigmoid(%n) %y = mul(%g, %x)"), "neg sigmoid mul");
}

#[test]
fn a_replacement_of_another_type_is_refused() {
    let mut module = module("%y = eq(%x, %x)");
    let function = module.functions()[0].clone();
    let said = rewrite(&mut module, &function, |r| Ok(Some(vec![r.operands()[0]]))).unwrap_err().to_string();
    assert!(said.contains("cannot be replaced by"), "{said}");
}

#[test]
fn exposed_assertions_give_the_first_that_fails() {
    let mut module = module(
        r#"%one = literal() f32 1.0 %two = literal() f32 2.0 %a = lt(%x, %two) %b = lt(%x, %one)
        %c = assert(%a) "not below 2" from "first" %d = assert(%b) "not below 1" %y = neg(%x)"#,
    );
    let run = |module: &Module, x: f32| {
        Interpreter::new(module, &Bindings::new())?.run("main", &[Tensor::from_f32([0; 0], &[x])?])
    };
    assert_eq!(run(&module, 3.0).unwrap_err().to_string(), r#"node "first": not below 2"#);
    let function = module.functions()[0].clone();
    let exposed = expose_effects(&mut module, &function).unwrap();
    module.replace_function(exposed.function).unwrap();
    assert_eq!(exposed.assertions[0], r#"node "first": not below 2"#);
    assert_eq!([0.0, 1.5, 3.0].map(|x| run(&module, x).unwrap()[1].to_i32()[0]), [Exposed::NONE_FAILED, 1, 0]);
}
