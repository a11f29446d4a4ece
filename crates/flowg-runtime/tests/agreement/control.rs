//! Branches, loops and measured sizes, against results worked out by hand.

use flowg_ir::{Bindings, Module, Tensor};
use flowg_runtime::{Model, Session, Workload};

fn sessions(text: &str) -> Vec<Box<dyn Session>> {
    let module = Module::from_text(&format!("flowg 1\nsymbol N min=0\nsymbol K min=0\n{text}")).unwrap();
    let workload = Workload::new(Model::from_module("control", module)).expect("main", Bindings::from_iter([("N", 1)]));
    crate::devices::sessions("control", &workload).into_iter().map(|(_, session)| session).collect()
}

fn ints(values: &[i32]) -> Tensor {
    Tensor::from_i32([values.len()], values).unwrap()
}

fn int(value: i32) -> Tensor {
    Tensor::from_i32([0; 0], &[value]).unwrap()
}

/// Runs on every device, and gives the submits that the last took.
fn expect(sessions: &mut [Box<dyn Session>], inputs: &[Tensor], wanted: &[Tensor]) -> u64 {
    let run = |session: &mut Box<dyn Session>| {
        let before = session.receipt().submits;
        assert_eq!(session.run("main", inputs).unwrap(), wanted, "on {}", session.receipt().device);
        session.receipt().submits - before
    };
    sessions.iter_mut().map(run).collect::<Vec<_>>().pop().unwrap()
}

const COLLATZ: &str = r#"
body @0 function "odd" {
  %n = input "n" : i32[]
  %one = literal() i32 1  %two = add(%n, %n)  %three = add(%two, %n)  %next = add(%three, %one)
  output "n" %next
}
body @1 function "even" {
  %n = input "n" : i32[]
  %one = literal() i32 1  %next = shr(%n, %one)
  output "n" %next
}
body @2 function "step" {
  %n = input "n" : i32[]  %steps = input "steps" : i32[]
  %one = literal() i32 1  %bit = and(%n, %one)  %odd = eq(%bit, %one)
  %next = if(%odd, %n) then=@0 else=@1
  %again = gt(%next, %one)  %more = add(%steps, %one)
  output "again" %again  output "n" %next  output "steps" %more
}
body @3 function "each" {
  %i = input "i" : i32[]  %all = input "all" : i32[N]  %starts = input "starts" : i32[N]
  %zero = literal() i32 0  %one = literal() i32 1  %n = gather(%starts, %i)  %go = gt(%n, %one)
  %end, %steps = while(%go, %n, %zero) body=@2 turns=0
  %filled = scatter(%all, %steps, %i) replace
  %next = add(%i, %one)  %count = dim() i32 N  %again = lt(%next, %count)
  output "again" %again  output "i" %next  output "all" %filled
}
function "main" {
  %starts = input "starts" : i32[N]
  %zero = literal() i32 0  %count = dim() i32 N  %go = lt(%zero, %count)  %none = broadcast(%zero) [N]
  %i, %all = while(%go, %zero, %none, %starts) body=@3 turns=N
  output "steps" %all
}"#;

#[test]
fn loops_nest_and_take_more_submits_only_if_they_run_long() {
    let mut sessions = sessions(COLLATZ);
    assert_eq!(expect(&mut sessions, &[ints(&[6, 1, 7])], &[ints(&[8, 0, 16])]), 1);
    assert!(expect(&mut sessions, &[ints(&[27])], &[ints(&[111])]) > 1);
    expect(&mut sessions, &[ints(&[])], &[ints(&[])]);
    for session in &mut sessions {
        [27, 3, 97].iter().for_each(|&start| session.submit("main", &[ints(&[start])]).unwrap());
        let steps: Vec<_> = std::iter::from_fn(|| session.receive().unwrap()).map(|y| y[0].to_i32()[0]).collect();
        assert_eq!(steps, [111, 7, 118]);
    }
}

#[test]
fn carried_values_change_all_at_once() {
    let mut sessions = sessions(
        r#"body @0 function "euclid" {
          %a = input "a" : i32[]  %b = input "b" : i32[]  %c = input "c" : i32[]  %d = input "d" : i32[]
          %rest = rem(%a, %b)  %again = cast(%rest) bool
          output "again" %again  output "a" %b  output "b" %rest  output "c" %d  output "d" %c
        }
        function "main" {
          %a = input "a" : i32[]  %b = input "b" : i32[]  %go = cast(%b) bool
          %divisor, %zero, %c, %d = while(%go, %a, %b, %a, %b) body=@0 turns=0
          output "divisor" %divisor  output "c" %c  output "d" %d  output "again" %d  output "a" %a
        }"#,
    );
    expect(&mut sessions, &[1071, 462].map(int), &[21, 462, 1071, 1071, 1071].map(int));
    expect(&mut sessions, &[5, 0].map(int), &[5, 5, 0, 0, 5].map(int));
}

#[test]
fn a_measured_size_shapes_later_work_in_the_same_submit() {
    let mut sessions = sessions(
        r#"function "main" {
          %x = input "x" : i32[N]  %count = input "count" : i32[]
          %k = measure(%count) K bound=N
          %tail = slice(%x) axis=0 start=N - K len=K step=1
          %sorted, %order = sort(%tail) axis=0 descending=false
          %odd = slice(%sorted) axis=0 start=0 len=(K + 1) / 2 step=2
          %best = argmax(%tail)
          output "odd" %odd  output "best" %best  output "k" %k
        }"#,
    );
    let x = ints(&[9, 4, 7, 1, 8]);
    assert_eq!(expect(&mut sessions, &[x.clone(), int(3)], &[ints(&[1, 8]), int(2), int(3)]), 1);
    expect(&mut sessions, &[x.clone(), int(99)], &[ints(&[1, 7, 9]), int(0), int(5)]);
    for session in &mut sessions {
        let error = session.run("main", &[x.clone(), int(-4)]).unwrap_err().to_string();
        assert!(error.contains("empty"), "{error}");
    }
    let long: Vec<_> = (0..3000).rev().collect();
    let wanted: Vec<_> = (0..2001).step_by(2).collect();
    expect(&mut sessions, &[ints(&long), int(2001)], &[ints(&wanted), int(0), int(2001)]);
}

#[test]
fn a_branch_that_is_not_taken_may_not_fit_the_sizes() {
    let mut sessions = sessions(
        r#"body @0 function "third on" {
          %x = input "x" : i32[N]  %rest = slice(%x) axis=0 start=2 len=N - 2 step=1
          %sums = scan(%rest) sum axis=0  %sum = reduce(%sums) max axis=0
          output "sum" %sum
        }
        body @1 function "none" { %x = input "x" : i32[N]  %none = literal() i32 -1  output "sum" %none }
        function "main" {
          %x = input "x" : i32[N]  %wish = input "wish" : i32[]  %go = cast(%wish) bool
          %sum = if(%go, %x) then=@0 else=@1
          output "sum" %sum
        }"#,
    );
    expect(&mut sessions, &[ints(&[1, 2, 3, 4]), int(1)], &[int(7)]);
    expect(&mut sessions, &[ints(&[1]), int(0)], &[int(-1)]);
    assert!(sessions.iter_mut().all(|session| session.run("main", &[ints(&[1]), int(1)]).is_err()));
}

#[test]
fn a_symbol_is_used_only_where_it_has_been_measured() {
    let fault = |text: &str| Module::from_text(&format!("flowg 1\nsymbol K min=0\n{text}")).unwrap_err().to_string();
    let (measure, used) = ("%n = literal() i32 1  %k = measure(%n) K bound=4", "%y = iota() i32[K] axis=0");
    assert!(fault(&format!("function \"f\" {{ {used} {measure} }}")).contains("has not been measured"));
    assert!(fault(&format!("function \"f\" {{ {measure} %l = measure(%n) K bound=4 }}")).contains("twice"));
    let bodies = format!(
        "body @0 function \"a\" {{ {measure} output \"k\" %k }} body @1 function \"b\" {{ %k = literal() i32 0 output \"k\" %k }}"
    );
    let after = format!("{bodies} function \"f\" {{ %c = literal() bool 1  %k = if(%c) then=@0 else=@1  {used} }}");
    assert!(fault(&after).contains("has not been measured"));
}

/// Counting loops one after another, the middle one in a branch. Each goes on from the count of the one before.
const THREE_LOOPS: &str = r#"
body @0 function "count" {
  %n = input "n" : i32[]  %end = input "end" : i32[]
  %one = literal() i32 1  %next = add(%n, %one)  %again = lt(%next, %end)
  output "again" %again  output "n" %next
}
body @1 function "taken" {
  %n = input "n" : i32[]  %end = input "end" : i32[]
  %go = lt(%n, %end)  %last = while(%go, %n, %end) body=@0 turns=9000
  output "n" %last
}
body @2 function "passed" {
  %n = input "n" : i32[]  %end = input "end" : i32[]
  output "n" %n
}
function "main" {
  %first = input "first" : i32[]  %second = input "second" : i32[]  %third = input "third" : i32[]
  %zero = literal() i32 0  %go = lt(%zero, %first)
  %a = while(%go, %zero, %first) body=@0 turns=9000
  %wanted = lt(%zero, %second)  %b = if(%wanted, %a, %second) then=@1 else=@2
  %more = lt(%b, %third)  %c = while(%more, %b, %third) body=@0 turns=9000
  output "a" %a  output "b" %b  output "c" %c
}"#;

#[test]
fn long_loops_take_submits_of_their_own() {
    let mut sessions = sessions(THREE_LOOPS);
    assert_eq!(expect(&mut sessions, &[5, 0, 7].map(int), &[5, 5, 7].map(int)), 3);
    // Only the loop that runs long goes again.
    assert_eq!(expect(&mut sessions, &[1, 8000, 8001].map(int), &[1, 8000, 8001].map(int)), 4);
}
