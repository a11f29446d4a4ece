//! Lux programs: the examples of the manual, mistakes, limits and the prompt.

#[cfg(unix)]
use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use crate::Desk;

const DEVICES: [&str; 3] = ["ref", "cpu", "vulkan"];

/// Each fenced block's language and text.
fn blocks(page: &str) -> Vec<(&str, &str)> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')).collect()
}

/// A `text` block after a program is what it prints, and an `error` block lists what its error says.
fn follow(page: &str) {
    let (desk, blocks) = (Desk::new(), blocks(page));
    assert!(blocks.len() > 1);
    for (at, (language, program)) in blocks.iter().enumerate().filter(|(_, x)| ["lux", "jm", "joule"].contains(&x.0)) {
        desk.write(&format!("example.{language}"), program);
        let inputs = if program.contains("main(x:") { "--random-inputs --dim N=3 --dim D=4 --dim K=5" } else { "" };
        for device in DEVICES {
            let line = format!("run example.{language} --device {device} {inputs}");
            match blocks.get(at + 1) {
                Some(("error", causes)) => causes.lines().for_each(|cause| desk.refuses(&line, 1, cause)),
                Some(("text", printed)) => assert_eq!(desk.run(&line).out, *printed, "{program} on {device}"),
                _ => _ = desk.run(&line),
            }
        }
    }
}

#[test]
fn the_manual_is_true() {
    follow(include_str!("../../../../docs/lux.md"));
    follow(include_str!("../../../../docs/gradients.md"));
    follow(include_str!("../../../../docs/languages.md"));
    follow(include_str!("../../../../docs/stages.md"));
    follow(include_str!("../../../../docs/window.md"));
}

#[test]
fn corner_cases_agree_on_every_device() {
    follow(include_str!("../../../../fixtures/lux/cases.md"));
}

#[test]
fn a_chain_with_a_sum_is_two_dispatches_at_most() {
    let desk = Desk::new();
    desk.write("made.lux", "let a = fill(1.0, [10_000_000])\nprint(sum(a + a * 2.0))");
    desk.write("given.lux", "fn main(a: f32[N]) { print(sum(a + a * 2.0)) }");
    for program in ["made.lux", "given.lux --random-inputs --dim N=10000000"] {
        desk.run(&format!("run {program} --device vulkan --receipt receipt.json"));
        let receipt: serde_json::Value = serde_json::from_slice(&desk.read("receipt.json")).unwrap();
        assert!(receipt["dispatches"].as_u64().unwrap() <= 2, "{receipt}");
    }
}

#[test]
fn limits_are_named() {
    let desk = Desk::new();
    let programs = [
        ("fn f(x) { f(x) + 1 }\nprint(f(1))".into(), "calls nest more than 256 deep"),
        ("fn f(x) { if x > 0 { f(x - 1) } else { x } }\nprint(f(i32(3)))".into(), "calls nest more than 256 deep"),
        (format!("print({}1{})", "(".repeat(10_000), ")".repeat(10_000)), "brackets nest more than"),
        (format!("print({}1)", "-".repeat(100_000)), "levels"),
        ("print(cumsum(ones([100_000, 10_000_000]), 1)[5, 5])".into(), "memory"),
        (
            "print(map i in 0..2 { var n = i\nwhile n >= 0 { n |= 1 }\nn })".into(),
            "more iterations than the device allows",
        ),
    ];
    for (program, cause) in programs {
        desk.write("limit.lux", program);
        desk.refuses("run limit.lux --device cpu", 1, cause);
    }
}

#[test]
fn a_compiled_program_prints_and_checks_but_writes_nothing() {
    let desk = Desk::new();
    desk.write("x.json", "[1, 2, 5]");
    desk.write("a.lux", "fn main(x: i32[N]) { print(\"{sum(x)} in {N}\")\nassert(x < 5, \"too large\") }");
    desk.write("b.lux", "write(\"b.npy\", ones([2]))");
    desk.run("compile a.lux --emit fg");
    desk.run("compile b.lux --emit fg");
    let outcome = desk.feed("run a.fg --input x.json --device cpu", "");
    assert_eq!((outcome.status, &*outcome.out), (Some(1), "8 in 3\n"));
    assert!(outcome.err.contains("a.lux:2") && outcome.err.contains("too large"), "{}", outcome.err);
    desk.write("c.lux", "import a from \"a.fg\"\na([9])");
    desk.refuses("run c.lux --device cpu", 1, "a check has failed at a.lux:2");
    desk.refuses("run b.fg --device cpu", 1, "b.npy");
    assert!(!desk.path("b.npy").exists());
}

#[test]
fn a_q4_k_written_in_lux_equals_the_built_in_one() {
    let (desk, blocks) = (Desk::new(), include_str!("../../../../fixtures/gguf/blocks.json"));
    let blocks: serde_json::Value = serde_json::from_str(blocks).unwrap();
    let (block, values) = (&blocks["Q4_K"]["block"], &blocks["Q4_K"]["values"]);
    let program = format!(
        "import codecs\nlet data = u8({block})\nfor own in [data, const(data) + 0] {{\n\
         print(all(decode(codecs.q4_k(), own) == {values})) }}"
    );
    desk.write("q.lux", program);
    assert_eq!(desk.run("run q.lux --device cpu").out, "true\ntrue\n");
}

#[test]
fn state_controls_and_dormant_stages_last_between_runs() {
    let desk = Desk::new();
    let program = "state total = ones([2])\ncontrol step = 1.0\ndormant stage double(x) { 2 * x } regulate { }\n\
                   fn main() { total = double(total) + step\nprint(total[0]) }";
    desk.write("s.lux", program);
    for device in ["cpu", "vulkan"] {
        assert_eq!(desk.run(&format!("run s.lux --device {device} --runs 3")).out, "2\n3\n4\n");
        let woken = desk.run(&format!("run s.lux --device {device} --runs 3 --wake double --control step=0.5 --watch"));
        assert_eq!(woken.out, "2.5\n5.5\n11.5\n");
        assert!(woken.err.contains("runs 3") && woken.err.contains("max_abs 1.100e1"), "{}", woken.err);
    }
    desk.refuses("run s.lux --wake triple", 1, "no control or dormant stage \"triple\"");
    desk.refuses("run s.lux --set size=3", 1, "no setting `size`");
}

#[test]
fn the_prompt_keeps_its_values_through_errors() {
    let lines = "var x = cumsum(ones([5]))\nlet big = x[x > 2]\nx + y\nx = x[i32([9])]\n:type big\nfn f(a) {\na * 2\n}\nf(x)\nx += 1\nsum(big) + x";
    for device in ["cpu", "vulkan"] {
        let outcome = Desk::new().feed(&format!("repl --device {device}"), lines);
        assert_eq!(outcome.out, "f32[3]\n[2, 4, 6, 8, 10]\n[14, 15, 16, 17, 18]\n", "{}", outcome.err);
        assert!(outcome.err.contains("there is no `y`") && outcome.err.contains("an index lies outside"));
    }
}

#[cfg(unix)]
#[test]
fn an_interrupt_ends_an_endless_loop_and_not_the_prompt() {
    for device in ["cpu", "vulkan"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flowg"));
        let mut child =
            command.args(["repl", "--device", device]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut input, mut output) =
            (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
        input.write_all(b"var n = sum(arange(4))\nn\nwhile n > 0 { n |= 1 }\nn\n").unwrap();
        assert_eq!(output.next().unwrap().unwrap(), "6");
        let (id, answer) = (child.id().to_string(), std::thread::spawn(move || output.next().unwrap().unwrap()));
        // A signal that comes before the line is read counts for nothing.
        std::thread::sleep(std::time::Duration::from_millis(200));
        while !answer.is_finished() {
            Command::new("sh").args(["-c", "kill -INT $0", &id]).status().unwrap();
            (0..200)
                .take_while(|_| !answer.is_finished())
                .for_each(|_| std::thread::sleep(std::time::Duration::from_millis(50)));
        }
        assert_eq!(answer.join().unwrap(), "6");
        drop(input);
        assert_eq!(child.wait().unwrap().code(), Some(1));
    }
}

#[test]
fn a_budget_counts_the_iterations_of_a_map_and_no_output_replaces_a_key_or_an_input() {
    let desk = Desk::new();
    for (name, count) in [("short.lux", 2), ("long.lux", 2_000_000)] {
        desk.write(
            name,
            format!("print(sum(map i in 0..2000 {{ var z = f32(i); for j in 0..{count} {{ z = sin(z) }}; z }}))"),
        );
    }
    desk.run("run short.lux --device cpu --max-joules 1");
    desk.refuses("run long.lux --device cpu --max-joules 1", 1, "budget");
    desk.run("key own");
    desk.refuses("run short.lux --device cpu --receipt own.key", 1, "a secret key");
    desk.refuses("compile short.lux --emit fg -o own.key", 1, "a secret key");
    desk.write("same.lux", "fn main(x: f32[N]) { x }");
    desk.write("x.json", "[1]");
    desk.refuses("run same.lux --device cpu --input x=x.json --receipt x.json", 1, "overwrite the input");
}
