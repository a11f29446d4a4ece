//! Receipts, budgets, calibration and placement.

use flowg_io::npy;
use serde_json::Value;

use crate::Desk;

/// A product in f32 on either side of a sum that only f64 gets right.
const MIXED: &str = r#"flowg 1
symbol N min=1
function "main" {
  %x = input "x" : f32[N, 8]
  %gram = matmul(%x, %x) transpose_b=true precision=exact
  %flat = reshape(%gram) [N*N]
  %wide = cast(%flat) f64
  %running = scan(%wide) sum axis=0
  %narrow = cast(%running) f32
  %square = reshape(%narrow) [N, N]
  %y = matmul(%square, %x) transpose_b=false precision=exact
  output "y" %y
  output "gram" %gram
  output "x" %x
}
"#;

/// Few dispatches with many bytes, and beside them many with few.
const APART: &str = r#"flowg 1
function "main" {
  %long = input "long" : f32[100]
  %short = input "short" : f32[2]
  %doubled = add(%long, %long)
  %once = scan(%short) sum axis=0
  %twice = scan(%once) sum axis=0
  %thrice = scan(%twice) sum axis=0
  output "doubled" %doubled
  output "thrice" %thrice
}
"#;

fn receipt(desk: &Desk, line: &str) -> Value {
    desk.run(&format!("{line} --receipt receipt.json"));
    let receipt: Value = serde_json::from_slice(&desk.read("receipt.json")).unwrap();
    let steps = receipt["steps"].as_array().unwrap();
    assert_eq!(receipt["dispatches"], steps.len(), "{line}");
    assert_eq!(receipt["picojoules"], steps.iter().map(|step| step["picojoules"].as_u64().unwrap()).sum::<u64>());
    assert!(steps.iter().all(|step| step["name"].is_string() && step["measured"] == receipt["measured"]));
    receipt
}

fn joules(receipt: &Value) -> f64 {
    receipt["picojoules"].as_f64().unwrap() / 1e12
}

#[test]
fn every_device_accounts_for_each_dispatch() {
    let desk = Desk::new();
    desk.write("control.fgt", include_str!("../../../../fixtures/emitters/control.fgt"));
    for device in ["ref", "cpu", "vulkan", "wasm", "webgpu"] {
        for job in ["model.gguf --raw -p abc -n 5", "control.fgt --random-inputs"] {
            let receipt = receipt(&desk, &format!("run {job} --device {device}"));
            assert!(joules(&receipt) > 0.0 && receipt["measured"] == false, "{device}");
            assert_eq!(receipt["steps"][0]["device"], receipt["device"]);
        }
    }
    assert!(desk.run("run model.gguf -p a -n 3").err.contains("J (estimated) a token"));
    assert!(desk.json("bench model.gguf -p 4 -n 2 --json")["results"][1]["joules"].as_f64() > Some(0.0));
}

/// Gives `cpu` a table in which a dispatch costs a joule and nothing else costs anything.
fn price_dispatches(desk: &Desk) {
    let wrote = desk.run("calibrate --device cpu --threads 1");
    let path = wrote.err.trim().strip_prefix("wrote ").unwrap();
    let mut table: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(wrote.out.contains("time alone"), table["counter"].is_null());
    let products = &table["kernels"]["matmul"];
    assert!(products["operation"]["seconds"].as_f64().unwrap() + products["byte"]["seconds"].as_f64().unwrap() > 0.0);

    std::fs::write(path, "{\"version\": 2}").unwrap();
    assert!(desk.run("run model.gguf -p a -n 1 --device cpu --threads 1").err.contains("its version is 2"));
    let [free, joule] = [0, 1].map(|joules| serde_json::json!({"seconds": 1e-6, "joules": joules}));
    table["kernels"] = serde_json::json!({"map": {"dispatch": joule, "operation": free, "byte": free}});
    (table["counter"], table["idle_watts"], table["peak_watts"]) = ("RAPL".into(), 0.into(), 9e8.into());
    (table["submit"], table["transfer"]) = (free.clone(), free);
    std::fs::write(path, table.to_string()).unwrap();
}

#[test]
fn a_calibration_prices_runs_and_a_budget_stops_them() {
    let desk = Desk::new();
    price_dispatches(&desk);
    let run = "run model.gguf --device cpu --threads 1 --raw -p cab";
    let (one, five) = (receipt(&desk, &format!("{run} -n 1")), receipt(&desk, &format!("{run} -n 5")));
    assert_eq!((joules(&five), &five["measured"]), (five["dispatches"].as_f64().unwrap(), &true.into()));
    let estimate = &desk.json("inspect model.gguf --device cpu --threads 1 --json")["placement"]["parts"][1];
    assert_eq!(4.0 * joules(estimate), joules(&five) - joules(&one));

    let limited = format!("{run} -n 50 --max-joules {}", joules(&five) + 1.0);
    let (stopped, text) = (desk.run(&limited), desk.run(&format!("{run} -n 5")).out);
    assert!(stopped.out == text && stopped.err.contains("--max-joules"), "{}", stopped.err);
    assert_eq!(joules(&receipt(&desk, &limited)), joules(&five));
    desk.refuses(&format!("{run} --max-joules {}", joules(&one) - 1.0), 1, "energy budget");
    desk.refuses(&format!("{run} --max-joules nan"), 2, "joules");

    let place =
        |flags| desk.json(&format!("inspect model.gguf --threads 1 --json --device {flags}"))["placement"].take();
    assert_eq!(place("cpu,vulkan")["parts"][0]["device"], "cpu");
    assert_eq!(place("cpu,vulkan --objective energy")["parts"][0]["device"], "vulkan:0");

    desk.write("apart.fgt", APART);
    let flags = "apart.fgt --threads 1 --device vulkan,cpu --objective latency";
    let parts = desk.json(&format!("inspect {flags} --json"))["placement"]["parts"].take();
    let places = parts.as_array().unwrap().iter().map(|part| ["device", "level", "dispatches"].map(|key| &part[key]));
    assert_eq!(serde_json::json!(Vec::from_iter(places)), serde_json::json!([["vulkan:0", 0, 1], ["cpu", 0, 3]]));
    let outputs = |flags: &str| desk.run(&format!("run {flags} --random-inputs")).out;
    assert_eq!(outputs(flags), outputs("apart.fgt --device ref"));
}

#[test]
fn what_a_gpu_cannot_compute_falls_to_the_cpu() {
    let mut desk = Desk::new();
    desk.environment.push(("FLOWG_TARGET", "float64=0"));
    desk.write("mixed.fgt", MIXED);
    let run = "run mixed.fgt --random-inputs --dim N=9";
    desk.refuses(&format!("{run} --device vulkan"), 1, "f64");
    desk.run(&format!("{run} --device ref --output-dir whole"));
    let receipt = receipt(&desk, &format!("{run} --device vulkan,cpu --output-dir split"));
    assert_eq!((&receipt["device"], &receipt["submits"]), (&"vulkan:0,cpu".into(), &3.into()));
    for output in 0..3 {
        let [a, b] =
            ["whole", "split"].map(|run| npy::read(&desk.path(&format!("{run}/output_{output}.npy"))).unwrap());
        assert!(a.ty() == b.ty() && a.to_f32().iter().zip(b.to_f32()).all(|(a, b)| (a - b).abs() < 1e-4));
    }
    let shown = desk.run("inspect mixed.fgt --dim N=9 --device vulkan,cpu --placement").out;
    assert!(shown.contains("on cpu at level 1") && shown.contains("this device has no f64"), "{shown}");
}

#[test]
fn what_a_gpu_cannot_hold_falls_to_the_cpu() {
    let desk = Desk::new();
    let run = "run model.gguf --raw -p cab -n 12";
    let (text, mut splits) = (desk.run(&format!("{run} --device ref")).out, 0);
    desk.refuses(&format!("{run} --device vulkan --max-device-memory 20K"), 1, "cannot hold");
    for limit in ["0", "18K", "30KiB", "0.04MB"] {
        let line = format!("{run} --device vulkan,cpu --max-device-memory {limit}");
        assert_eq!(desk.run(&line).out, text, "{limit}");
        splits += usize::from(receipt(&desk, &line)["device"] == "vulkan:0,cpu");
    }
    assert!(splits >= 2);
    let whole = receipt(&desk, &format!("{run} --device vulkan,cpu --max-device-memory 1G"));
    assert_eq!((&whole["device"], &whole["submits"]), (&"vulkan:0".into(), &12.into()));
    desk.refuses(&format!("{run} --max-device-memory lots"), 2, "expected a size");
    desk.refuses(&format!("{run} --device cpu,cpu"), 1, "twice");
}
