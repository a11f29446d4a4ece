//! Each kind of bad input gets its cause named, and leaves no output behind.

use crate::Desk;
use crate::commands::GRAPH;
use crate::gguf::Tiny;

fn flipped(mut bytes: Vec<u8>, index: usize) -> Vec<u8> {
    bytes[index] ^= 1;
    bytes
}

#[test]
fn bad_model_files() {
    let desk = Desk::new();
    desk.run("compile model.gguf --emit fg");
    let (gguf, fg) = (desk.read("model.gguf"), desk.read("model.fg"));
    let files = [
        (Vec::new(), "empty"),
        ("\n<!DOCTYPE html><html>".into(), "HTML page"),
        ("version https://git-lfs.github.com/spec/v1\nsize 1\n".into(), "Git LFS pointer"),
        ("Entry not found".into(), "not a GGUF"),
        (flipped(gguf.clone(), 0), "not a GGUF"),
        (gguf[..100].into(), "truncated"),
        (gguf[..gguf.len() - 1].into(), "truncated"),
        (flipped(gguf.clone(), 14), "tensor"),
        (Tiny { offset: 1 << 40, ..Tiny::default() }.bytes(), "truncated"),
        (Tiny { without: "blk.0.ffn_up", ..Tiny::default() }.bytes(), "blk.0.ffn_up.weight"),
        (Tiny { architecture: "vicuna", ..Tiny::default() }.bytes(), "vicuna"),
        (Tiny { encoding: 999, ..Tiny::default() }.bytes(), "999"),
        (fg[..fg.len() - 1].into(), "truncated"),
        (flipped(fg.clone(), 200), "checksum"),
        (flipped(fg.clone(), fg.len() - 1), "checksum"),
    ];
    for (bytes, cause) in files {
        desk.write("bad.gguf", bytes);
        desk.refuses("run bad.gguf -p a", 1, cause);
        desk.refuses("compile bad.gguf --emit spirv", 1, "bad.gguf");
    }
    assert!(!desk.path("bad.spirv").exists());
    desk.refuses("inspect absent.gguf", 1, "absent.gguf");
    desk.refuses("inspect .", 1, "no plan.json");
}

#[test]
fn a_damaged_or_unsuited_folder() {
    let mut desk = Desk::new();
    desk.write("graph.fgt", GRAPH);
    desk.run("compile model.gguf --emit spirv");
    let kernel = format!("kernels/{}.spv", desk.json("inspect model.spirv --json")["kernels"][0].as_str().unwrap());
    for name in ["plan.json", "weights.bin", &kernel] {
        let path = format!("model.spirv/{name}");
        let whole = desk.read(&path);
        for damaged in [flipped(whole.clone(), whole.len() / 2), whole[..whole.len() / 2].into()] {
            desk.write(&path, damaged);
            desk.refuses("run model.spirv -p a", 1, &format!("{name}: the file is damaged"));
        }
        desk.write(&path, whole);
    }
    desk.refuses("run model.spirv -p a --device ref", 1, "needs a Vulkan device");
    desk.refuses("compile model.spirv --emit fg", 1, "already compiled");
    let plan = String::from_utf8(desk.read("model.spirv/plan.json")).unwrap();
    desk.write("model.spirv/plan.json", plan.replacen("\"version\": 1", "\"version\": 99", 1));
    desk.refuses("run model.spirv -p a", 1, "version 99");

    desk.environment.push(("FLOWG_TARGET", ""));
    desk.run("compile graph.fgt --emit spirv --target vulkan");
    desk.environment.push(("FLOWG_TARGET", "portable"));
    desk.refuses("run graph.spirv --random-inputs --dim N=1", 1, "--target portable");
}

#[test]
fn bad_jobs() {
    let desk = Desk::new();
    desk.refuses("run model.gguf --tokens 1,27 --logits out.npy", 1, "token id 27 at position 1 is out of range");
    desk.refuses("run model.gguf --tokens -1 --logits out.npy", 1, "out of range");
    desk.refuses("run model.gguf --tokens 1,2,3 --ctx 2 --logits out.npy", 1, "more than the context of 2");
    desk.refuses(&format!("run model.gguf --raw -p {}", "a".repeat(65)), 1, "65 tokens, more than the context of 64");
    desk.refuses(&format!("run model.gguf -p {}", "a".repeat(6000)), 1, "at least 1000 tokens");
    desk.refuses("run model.gguf --raw", 1, "no tokens");
    desk.refuses("run model.gguf -p a --top-p 2", 1, "top-p");
    desk.refuses("run model.gguf --device vulkan --tokens 1 --logits out.npy --ctx 2000000000", 1, "too large");
    desk.refuses("run model.gguf --tokens 1 --logits absent/out.npy", 1, "cannot be written");
    desk.refuses("run model.gguf --tokens 1 --logits model.gguf", 1, "overwrite the input");
    desk.refuses("compile model.gguf --emit fg -o ./model.gguf", 1, "overwrite the input");
    desk.refuses("bench model.gguf", 1, "context of 64");
    assert_eq!(std::fs::read_dir(desk.path("")).unwrap().count(), 1);

    desk.write("graph.fgt", GRAPH);
    desk.refuses("run graph.fgt", 1, "main(a: f32[N], b: f32[N])");
    desk.refuses("run graph.fgt --random-inputs", 1, "--dim");
    desk.refuses("run graph.fgt --random-inputs --dim M=2", 1, "no dimension \"M\"");
    desk.refuses("run graph.fgt --input graph.fgt", 1, "graph.fgt: read as CSV: line 1");
    desk.refuses("run graph.fgt -p a", 2, "language model");
    desk.refuses("run model.gguf --tokens 1", 2, "--logits");
    desk.refuses("run model.gguf --tokens 1 --logits out.npy -p a", 2, "cannot be used with");
}

#[test]
fn missing_devices() {
    let mut desk = Desk::new();
    for (device, cause) in [("gpu", "unknown device"), ("vulkan:99", "no vulkan:99")] {
        desk.refuses(&format!("run model.gguf -p a --device {device}"), 1, cause);
    }
    desk.environment = vec![("FLOWG_TARGET", "subgroup")];
    desk.refuses("run model.gguf -p a", 1, "FLOWG_TARGET");
    desk.environment = vec![("FLOWG_VALIDATE", "1"), ("VK_LAYER_PATH", "absent")];
    desk.refuses("run model.gguf -p a", 1, "validation layer");

    desk.environment = vec![("VK_ICD_FILENAMES", "absent.json"), ("VK_DRIVER_FILES", "absent.json")];
    desk.refuses("run model.gguf -p a --device vulkan", 1, "no Vulkan driver");
    let fallback = desk.run("run model.gguf -p a -n 4 --receipt receipt.json");
    assert!(String::from_utf8_lossy(&desk.read("receipt.json")).contains(r#""device": "cpu""#));
    assert_eq!(fallback.out, desk.run("run model.gguf -p a -n 4 --device ref").out);
    assert_eq!(desk.json("devices --json")[0]["id"], "cpu");

    desk.environment = vec![("FLOWG_SIMD", "mmx")];
    desk.refuses("run model.gguf -p a --device cpu", 1, "FLOWG_SIMD");
    desk.environment = vec![("FLOWG_SIMD", "portable")];
    assert_eq!(fallback.out, desk.run("run model.gguf -p a -n 4 --device cpu --threads 5").out);
}

#[test]
fn no_gguf_file_is_ever_overwritten() {
    let desk = Desk::new();
    desk.write("part-2.gguf", desk.read("model.gguf"));
    desk.refuses("compile model.gguf --emit fg -o part-2.gguf", 1, "overwrite a GGUF");
    assert_eq!(desk.read("part-2.gguf"), desk.read("model.gguf"));
}
