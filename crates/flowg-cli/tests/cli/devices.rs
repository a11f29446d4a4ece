//! Checks of a device, and devices unlike this one.

use crate::Desk;

/// With vectors of this width lavapipe reports subgroups of 32, and shuffles wrongly in them.
const BROKEN: &str = "LP_NATIVE_VECTOR_WIDTH=1024 FLOWG_TARGET= XDG_CACHE_HOME=$PWD $FLOWG";
const GENERATE: &str = "--raw -p abc -n 9 --temp 0";

#[test]
fn a_fast_path_that_is_wrong_is_turned_off_and_a_folder_that_needs_it_refused() {
    let desk = Desk::new();
    let found = desk.shell(&format!("{BROKEN} run model.gguf --device vulkan {GENERATE}"));
    assert_eq!(found.out, desk.run(&format!("run model.gguf --device ref {GENERATE}")).out, "{}", found.err);
    let verdicts: Vec<_> = std::fs::read_dir(desk.path("flowg/checks")).unwrap().collect();
    let verdict = std::fs::read_to_string(verdicts[0].as_ref().unwrap().path()).unwrap();
    // An older lavapipe has no such width.
    if verdict != "[]" {
        assert_eq!(verdict, r#"["subgroups"]"#);
        let unchecked = BROKEN.replace("TARGET=", "TARGET=check=0");
        let refused = desk.shell(&format!(
            "{unchecked} compile model.gguf --emit spirv --target vulkan && {BROKEN} run model.spirv {GENERATE}"
        ));
        assert!(refused.err.contains("the kernels use subgroups, with which it computes wrong"), "{}", refused.err);
    }
}

#[test]
fn the_report_has_every_check_of_a_device() {
    let desk = Desk::new();
    let report = &desk.json("devices --check --device cpu --json")["devices"][0];
    let findings = report["report"]["findings"].as_array().unwrap();
    assert!(findings.len() > 30 && findings.iter().all(|finding| finding["fault"].is_null()), "{report}");
    assert!(
        desk.run("devices --check --device cpu").out.ends_with(&format!("{0} of {0} checks passed\n", findings.len()))
    );
    desk.refuses("devices --check --device tpu", 1, "unknown device");
}

#[test]
fn a_run_in_pieces_and_in_shared_memory_gives_the_same_text() {
    let mut desk = Desk::new();
    let line = format!("run model.gguf --device vulkan --receipt receipt.json {GENERATE}");
    let run = |desk: &Desk| {
        let text = desk.run(&line).out;
        let receipt: serde_json::Value = serde_json::from_slice(&desk.read("receipt.json")).unwrap();
        (text, receipt["submits"].as_u64().unwrap())
    };
    let (text, submits) = run(&desk);
    desk.environment.push(("FLOWG_TARGET", "submit_ms=1,unified_memory=1"));
    let (same, more) = run(&desk);
    assert!(same == text && more > submits, "{same:?} in {more} submits, {text:?} in {submits}");
}
