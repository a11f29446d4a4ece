//! Files that earlier releases wrote. They are frozen: a failure here is mended in the reader, never in the fixture.

use crate::Desk;

#[test]
fn a_program_of_version_1_reads_prints_checks_and_writes() {
    let desk = Desk::new();
    desk.write("program.fg", include_bytes!("../../../../fixtures/stored/v1-program.fg"));
    desk.write("x.json", "[1, -2]");
    desk.write("t.csv", "kind,n\nb,5\na,2\nb,7\n");
    let run = "run program.fg --device cpu --input x.json --allow-read . --allow-write .";
    let said = desk.run(run).out;
    assert!(said.starts_with("turn 0\nturn 1\nb [1, 2] 1\n") && said.ends_with("f32[2] = 3, -6\n"), "{said}");
    assert_eq!(desk.read("out.csv"), b"kind,twice\nb,10\na,4\nb,14\n");
    desk.write("t.csv", "kind,n\nb,-5\na,2\nb,1\n");
    assert!(desk.feed(run, "").err.contains("the sum is -2"));
}

#[test]
fn the_composites_of_version_1_are_those_of_their_text() {
    let desk = Desk::new();
    desk.write("layers.fg", include_bytes!("../../../../fixtures/stored/v1-layers.fg"));
    desk.write("layers.fgt", include_bytes!("../../../../fixtures/emitters/layers.fgt"));
    assert_eq!(desk.run("compile layers.fg --emit text").out, desk.run("compile layers.fgt --emit text").out);
}

#[test]
fn a_program_of_version_1_keeps_the_types_of_its_columns() {
    let (desk, table) = (Desk::new(), include_str!("../../../../fixtures/stored/v1-table.csv"));
    desk.write("table.fg", include_bytes!("../../../../fixtures/stored/v1-table.fg"));
    desk.write("v1-table.csv", table);
    let run = "run table.fg --device cpu --allow-read . --allow-write .";
    let printed = "7.75 12 1 12636 2 2024-12-31 2024-03-05T12:30:00\noutput.0: f32[3] = 1.5, 2.25, 4\n\
                   output.1: i32[3] = 3, 4, 5\noutput.2: f32[3] = 1987, NaN, 2004\noutput.3: f32[3] = 1, NaN, 0\n";
    assert_eq!(desk.run(run).out, printed);
    let written = "city,price,count,built,is_new,zip,day,at\nOslo,1.5,3,1987.0,1.0,501,2024-03-05,2024-03-05T12:30:00\n\
                   Rome,2.25,4,,,2134,,2024-06-30T22:15:00\nOslo,4.0,5,2004.0,0.0,10001,2024-12-31,\n";
    assert_eq!(String::from_utf8(desk.read("out.csv")).unwrap(), written);
    desk.write("v1-table.csv", table.replace("1.5,3", "0.1,30"));
    assert!(desk.run(run).out.starts_with("6.35 39 1 "));
    for (old, new) in [("Rome", "Lima"), ("1.5,3", "1.5,3000000000"), ("1987", "16777217")] {
        desk.write("v1-table.csv", table.replace(old, new));
        assert_eq!(desk.feed(run, "").status, Some(1), "{new}");
    }
}

#[test]
fn a_program_of_version_1_asks_the_url_that_it_holds() {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:28613").unwrap();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let head: Vec<_> = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|x| !x.is_empty()).collect();
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\nsold\n30\n400\n").unwrap();
        head
    });
    let mut desk = Desk::new();
    desk.environment.push(("NO_PROXY", "127.0.0.1"));
    desk.write("url.fg", include_bytes!("../../../../fixtures/stored/v1-url.fg"));
    assert_eq!(desk.run("run url.fg --device cpu --allow-host 127.0.0.1").out, "430\n");
    assert_eq!(server.join().unwrap()[0], "GET /sales.csv?year=2024 HTTP/1.1");
}

/// What release 6714a48 answers on every device. In each greedy step the best logit leads by 4% of the largest.
#[track_caller]
fn chats_as_it_did(model: &str, device: &str) {
    let desk = Desk::new();
    let run = |flags: &str, input| {
        let model = format!("{}/../../fixtures/stored/{model}", env!("CARGO_MANIFEST_DIR"));
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_flowg"));
        let outcome = desk.finish(command.args(flags.split(' ')).arg(model), input);
        assert_eq!(outcome.status, Some(0), "{}", outcome.err);
        outcome.out
    };
    assert_eq!(run("tokenize", "<|im_start|> the cat"), "[39,35,38]\n");
    assert_eq!(run(&format!("run --device {device} -n 6"), "tell me"), "lyue cq");
    assert_eq!(run(&format!("run --device {device} -n 6 --chat"), " who is there? \n"), "yue cue\n");
    assert_eq!(run(&format!("run --device {device} --temp 0.8 --top-k 5 --seed 7 -n 5"), "the cat?"), "lzxlh");
}

#[test]
fn a_chat_model_of_version_1_answers_on_the_processor() {
    chats_as_it_did("v1-chat.fg", "cpu");
}

#[test]
fn a_compiled_chat_model_of_version_1_answers_on_vulkan() {
    chats_as_it_did("v1-chat.spirv", "vulkan");
}

/// Both hold `loop.fgt`: they halve `x` until all of it is below one, and then negate it with a kernel of their own.
#[test]
fn folders_of_versions_2_and_3_loop_and_bind() {
    let desk = Desk::new();
    desk.write("x.json", "[40, -3, 0.5, 7]");
    for version in [2, 3] {
        let folder = format!("{}/../../fixtures/plan/v{version}.spirv", env!("CARGO_MANIFEST_DIR"));
        let plan: serde_json::Value =
            serde_json::from_slice(&std::fs::read(format!("{folder}/plan.json")).unwrap()).unwrap();
        assert_eq!(plan["version"], version);
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_flowg"));
        let outcome = desk.finish(command.args(["run", &folder, "--input", "x.json", "--allow-kernels"]), "");
        assert!(outcome.out.contains("-0.625, 0.046875, -0.0078125, -0.109375"), "{}{}", outcome.out, outcome.err);
    }
}
