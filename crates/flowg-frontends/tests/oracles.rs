//! Logits against those of llama.cpp, for the models in `../shared/oracles/gguf` if that folder is there.

use std::path::{Path, PathBuf};

use flowg_frontends::gguf;
use flowg_ir::{Bindings, Interpreter, Tensor};

fn oracles() -> Option<PathBuf> {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared");
    let shared = std::env::var_os("FLOWG_SHARED").map_or(beside, PathBuf::from);
    Some(shared.join("oracles/gguf")).filter(|folder| folder.is_dir())
}

fn read_npy(path: &Path) -> Vec<f32> {
    let file = std::fs::read(path).unwrap();
    let start = 10 + usize::from(u16::from_le_bytes([file[8], file[9]]));
    file[start..].as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

fn logits(interpreter: &mut Interpreter, tokens: &[i32], batch: usize) -> Vec<f32> {
    interpreter.reset();
    let mut all = Vec::new();
    for (chunk, first) in tokens.chunks(batch).zip((0..).step_by(batch)) {
        let wanted: Vec<i32> = (0..chunk.len() as i32).collect();
        let positions: Vec<i32> = wanted.iter().map(|index| first + index).collect();
        let inputs =
            [chunk, &positions, &vec![0; chunk.len()], &wanted].map(|v| Tensor::from_i32([v.len()], v).unwrap());
        all.extend(interpreter.run("forward", &inputs).unwrap()[0].to_f32());
    }
    all
}

#[test]
fn every_architecture_and_encoding_matches_llama_cpp() {
    let Some(folder) = oracles() else { return eprintln!("skipped: no oracles") };
    let cases: Vec<serde_json::Value> =
        serde_json::from_slice(&std::fs::read(folder.join("cases.json")).unwrap()).unwrap();
    for case in &cases {
        let name = case["name"].as_str().unwrap();
        let module = gguf::load(folder.join(case["file"].as_str().unwrap())).unwrap();
        let tokens = std::fs::read_to_string(folder.join(format!("{name}.tokens"))).unwrap();
        let tokens: Vec<i32> = tokens.trim().split(',').map(|id| id.parse().unwrap()).collect();
        let want = read_npy(&folder.join(format!("{name}.logits.npy")));

        let mut interpreter = Interpreter::new(&module, &Bindings::from_iter([("S", 1), ("C", 64)])).unwrap();
        let got = logits(&mut interpreter, &tokens, tokens.len());
        assert!(got.len() == want.len() && got.iter().all(|logit| logit.is_finite()), "{name}");
        let peak = want.iter().fold(0.0, |peak, logit| logit.abs().max(peak));
        let error = got.iter().zip(&want).fold(0.0, |worst, (a, b)| (a - b).abs().max(worst)) / peak;
        eprintln!("{name}: {error:.1e}");
        // The interpreter rounds only the cache, so quantized models get the tolerance of f16 ones.
        assert!(error <= 5e-3, "{name}: {error}");
        assert!(logits(&mut interpreter, &tokens, 7) == got, "{name}: the batch size changes the logits");
    }
}
