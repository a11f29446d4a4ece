//! What the commands do with good input.

use flowg_io::npy;
use flowg_ir::Tensor;
use serde_json::{Value, json};

use crate::Desk;
use crate::gguf::VOCABULARY;

pub(crate) const GRAPH: &str = r#"flowg 1
symbol N min=1
function "main" {
  %a = input "a" : f32[N]
  %b = input "b" : f32[N]
  %difference = sub(%a, %b)
  output "difference" %difference
}
"#;

fn logits(desk: &Desk, model: &str, flags: &str) -> Tensor {
    desk.run(&format!("run {model} --tokens 3,1,4,1,5,9,2,6,26 --logits out.npy {flags}"));
    npy::read(&desk.path("out.npy")).unwrap()
}

#[test]
fn every_stored_form_gives_the_same_logits_bit_for_bit() {
    let desk = Desk::new();
    desk.run("compile model.gguf --emit fg");
    desk.run("compile model.gguf --emit text -o model.fgt");
    desk.run("compile model.fg --emit spirv --target vulkan");
    let reference = logits(&desk, "model.gguf", "--device ref");
    assert_eq!(reference.shape(), [9, VOCABULARY as usize]);
    assert_eq!(logits(&desk, "model.fg", "--device ref"), reference);
    let largest = reference.to_f32().into_iter().map(f32::abs).fold(0.0, f32::max);
    for flags in ["--device vulkan", "--device vulkan --batch 1"] {
        let direct = logits(&desk, "model.gguf", flags);
        // The oracles' tolerance for unquantized weights.
        assert!(direct.to_f32().iter().zip(reference.to_f32()).all(|(a, b)| (a - b).abs() <= 5e-3 * largest));
        for model in ["model.fg", "model.fgt", "model.spirv"] {
            assert_eq!(logits(&desk, model, flags), direct, "{model} {flags}");
        }
    }
}

#[test]
fn greedy_text_is_the_best_token_of_each_row_of_logits() {
    let desk = Desk::new();
    let mut tokens = vec![2, 0, 1];
    for _ in 0..12 {
        let ids: Vec<_> = tokens.iter().map(usize::to_string).collect();
        desk.run(&format!("run model.gguf --device ref --tokens {} --logits out.npy", ids.join(",")));
        let logits = npy::read(&desk.path("out.npy")).unwrap().to_f32();
        let row = &logits[logits.len() - VOCABULARY as usize..];
        tokens.push((0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap());
    }
    let text: String = tokens[3..].iter().filter_map(|&token| ('a'..='z').nth(token)).collect();
    assert!(text.len() > 6);
    desk.run("compile model.gguf --emit spirv");
    for model in ["model.gguf --device ref", "model.gguf --device vulkan", "model.spirv"] {
        assert_eq!(desk.run(&format!("run {model} --raw -p cab -n 12")).out, text, "{model}");
    }
    assert_eq!(desk.feed("run model.gguf --device ref --raw -n 12", "\u{feff}cab\r\n\r\n").out, text);
}

#[test]
fn the_chat_template_frames_the_prompt_and_a_seed_repeats_a_sample() {
    let desk = Desk::new();
    let text = |flags: &str| desk.run(&format!("run model.gguf --device ref -n 20 {flags}")).out;
    assert_eq!(text("-p hi"), text("--raw -p <turn>userhi<turn>model"));
    assert_ne!(text("-p hi"), text("--raw -p hi"));
    assert_eq!(text("-p hi --temp 2 --seed 1"), text("-p hi --temp 2 --seed 1"));
    assert_ne!(text("-p hi --temp 2 --seed 1"), text("-p hi --temp 2 --seed 2"));
}

#[test]
fn a_receipt_counts_one_submit_for_each_token() {
    let desk = Desk::new();
    desk.run("compile model.gguf --emit spirv");
    let profile = desk.run("run model.spirv --device vulkan:0 --raw -p abc -n 5 --receipt receipt.json --profile").err;
    assert!(profile.contains("dispatch of greedy") && profile.contains("kernel of prompt"), "{profile}");
    let plan: Value = serde_json::from_slice(&desk.read("model.spirv/plan.json")).unwrap();
    let entries = plan["body"]["plan"]["entries"].as_array().unwrap();
    let steps = |name| entries.iter().find(|entry| entry["name"] == name).unwrap()["steps"].as_array().unwrap().len();
    let receipt: Value = serde_json::from_slice(&desk.read("receipt.json")).unwrap();
    assert_eq!(
        json!([receipt["device"], receipt["submits"], receipt["dispatches"]]),
        json!(["vulkan:0", 5, steps("prompt") + 4 * steps("greedy")])
    );
}

#[test]
fn a_graph_runs_on_files_by_name_or_in_order() {
    let desk = Desk::new();
    desk.write("graph.fgt", format!("\u{feff}\n{}", GRAPH.replace('\n', "\r\n")));
    npy::write(&desk.path("five.npy"), &Tensor::from_f32([2], &[5.0, 5.0]).unwrap()).unwrap();
    npy::write(&desk.path("x.npy"), &Tensor::from_f32([2], &[1.0, 7.5]).unwrap()).unwrap();
    desk.run("compile graph.fgt --emit spirv --dim N=2");
    for model in ["graph.fgt --device ref", "graph.fgt --device vulkan", "graph.spirv"] {
        assert_eq!(
            desk.run(&format!("run {model} --input five.npy --input x.npy")).out,
            "difference: f32[2] = 4, -2.5\n"
        );
        desk.run(&format!("run {model} --input five.npy --input a=x.npy --output-dir out"));
        assert_eq!(npy::read(&desk.path("out/output_0.npy")).unwrap().to_f32(), [-4.0, 2.5]);
    }
    let random = |device| desk.run(&format!("run graph.fgt --random-inputs --dim N=99 --device {device}")).out;
    assert_eq!(random("vulkan"), random("ref"));
    assert_eq!(desk.json("bench graph.fgt --dim N=99 --json")["results"][0]["test"], "run");
}

#[test]
fn bench_reports_its_tests_and_samples() {
    let desk = Desk::new();
    let report = desk.json("bench model.gguf --device vulkan -p 8 -n 4 --depth 3 -r 3 --json");
    assert!(report["device_bytes"].as_u64().unwrap() > 0);
    for (index, (test, tokens)) in [("pp8", 8.0), ("tg4", 4.0)].into_iter().enumerate() {
        let result = &report["results"][index];
        let mut samples: Vec<f64> = serde_json::from_value(result["samples_ms"].clone()).unwrap();
        samples.sort_by(f64::total_cmp);
        assert_eq!((&result["test"], samples.len(), &result["median_ms"]), (&json!(test), 3, &json!(samples[1])));
        assert!((result["per_second"].as_f64().unwrap() * samples[1] / 1e3 - tokens).abs() < 1e-9);
    }
    assert_eq!(desk.json("bench model.gguf --device ref -p 0 -n 2 --json")["results"].as_array().unwrap().len(), 1);
}

#[test]
fn the_describing_commands_describe() {
    let desk = Desk::new();
    assert_eq!(desk.feed("tokenize model.gguf", "cab").out, "[2,0,1]\n");
    let description = desk.json("inspect model.gguf --json");
    assert_eq!(description["metadata"]["llm.vocabulary"], VOCABULARY);
    assert_eq!(description["functions"][0]["outputs"][0]["name"], "logits");
    assert!(desk.run("inspect model.gguf").out.contains("forward(tokens: i32[T]"));
    assert!(desk.run("compile model.gguf --emit dot").out.contains("constant\\nblk.0.attn_q.weight"));
    assert_eq!(desk.json("devices --json")[0]["id"], "vulkan:0");
}

#[test]
fn tuning_is_kept_and_a_damaged_record_of_it_is_harmless() {
    let mut desk = Desk::new();
    let cache = desk.path("cache");
    desk.environment.push(("XDG_CACHE_HOME", cache.to_str().unwrap().to_owned().leak()));
    desk.write("graph.fgt", GRAPH);
    let run = || desk.run("run graph.fgt --device vulkan --random-inputs --dim N=999").out;
    let before = run();
    assert!(desk.run("tune graph.fgt --dim N=999").out.contains("all kernels"));
    let record = std::fs::read_dir(cache.join("flowg/tuning")).unwrap().next().unwrap().unwrap().path();
    assert!(serde_json::from_slice::<serde_json::Value>(&std::fs::read(&record).unwrap()).unwrap().is_object());
    assert_eq!(run(), before);
    std::fs::write(record, "{\"half").unwrap();
    assert_eq!(run(), before);
}

/// The folder holds `y = max(0, x · [1, 2; 3, -4]ᵀ)`. It is frozen: every later version must run it as it is.
#[test]
fn a_folder_of_version_1_still_runs() {
    let desk = Desk::new();
    npy::write(&desk.path("x.npy"), &Tensor::from_f32([2, 2], &[1.0, 1.0, 5.0, 0.5]).unwrap()).unwrap();
    let frozen = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/plan/v1.spirv");
    std::fs::create_dir_all(desk.path("v1/kernels")).unwrap();
    for file in ["plan.json", "weights.bin", "kernels/matmul_0.spv"] {
        std::fs::copy(frozen.join(file), desk.path("v1").join(file)).unwrap();
    }
    desk.run("run v1 --input x.npy --output-dir out");
    assert_eq!(npy::read(&desk.path("out/output_0.npy")).unwrap().to_f32(), [3.0, 0.0, 6.0, 13.0]);
}
