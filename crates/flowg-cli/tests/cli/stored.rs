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
