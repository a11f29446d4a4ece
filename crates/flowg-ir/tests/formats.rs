//! The text form and `.fg` files: frozen fixtures, round trips and damage.

use std::io::Write;
use std::path::{Path, PathBuf};

use flowg_ir::{Bindings, Constant, DType, Interpreter, Metadata, Module, Result, Tensor, is_fg};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/ir").join(name)
}

fn text() -> String {
    std::fs::read_to_string(fixture("v1.fgt")).unwrap().replace("\r\n", "\n")
}

fn open(bytes: &[u8]) -> Result<Module> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Module::open(&file)
}

fn saved(module: &Module) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    module.save(folder.path().join("m.fg")).unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1, "a temporary file is left behind");
    std::fs::read(folder.path().join("m.fg")).unwrap()
}

#[test]
fn version_1_stays_readable() {
    let module = Module::from_text(&text()).unwrap();
    assert_eq!(module.to_text(), text());
    let stored = Module::open(fixture("v1.fg")).unwrap();
    assert_eq!(stored, module);
    assert_eq!(saved(&module), std::fs::read(fixture("v1.fg")).unwrap());

    // The weights decode to [[1, 1.5, 5, -1], [-3, -3, -3, -3]].
    let mut interpreter = Interpreter::new(&stored, &Bindings::new()).unwrap();
    let x = [Tensor::from_f32([1, 4], &[1.0, 2.0, 3.0, 4.0]).unwrap()];
    assert_eq!(interpreter.run("main", &x).unwrap()[0].to_f32(), [225.0, 900.0]);
    assert_eq!(interpreter.run("main", &x).unwrap()[0].to_f32(), [450.0, 1800.0]);
    interpreter.reset();
    assert_eq!(interpreter.run("main", &x).unwrap()[0].to_f32(), [225.0, 900.0]);
    for (x, counted) in [(10, &[0][..]), (9, &[0, 1]), (2, &[]), (-1, &[0])] {
        assert_eq!(interpreter.run("control", &[Tensor::from_i32([], &[x]).unwrap()]).unwrap()[0].to_i32(), counted);
    }
}

#[test]
fn a_codebook_stays_readable() {
    let text = std::fs::read_to_string(fixture("codebook.fgt")).unwrap();
    let stored = Module::open(fixture("codebook.fg")).unwrap();
    assert_eq!(stored, Module::from_text(&text).unwrap());
    assert_eq!(stored.constants()[0].to_tensor().to_f32(), [2.0, -3.0, 0.5]);
    for (good, bad) in [("length=2", "length=0"), ("length=2", "length=3"), ("[3, 0, 1]", "[4, 0, 1]")] {
        assert!(Module::from_text(&text.replace(good, bad)).unwrap_err().cause().contains("codebook"));
    }
}

#[test]
fn layout_and_comments_mean_nothing() {
    let untidy = format!("\u{feff}# a comment\r\n{}", text().replace('\n', " # more\r\n\r\n\t"));
    assert_eq!(Module::from_text(&untidy).unwrap(), Module::from_text(&text()).unwrap());
}

#[test]
fn random_constants_and_names_round_trip() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut module = Module::new();
    for _ in 0..400 {
        let (dtype, shape) = (*rng.choice(DType::ALL).unwrap(), [rng.usize(..4), rng.usize(..30)]);
        let bytes: Vec<u8> = (0..shape[0] * shape[1] * dtype.bytes()).map(|_| rng.u8(..)).collect();
        let name: String = (0..8).map(|i| rng.char('\0'..=if i % 2 == 0 { '\u{7f}' } else { char::MAX })).collect();
        module.metadata_mut().set(&name, vec![f64::from_bits(rng.u64(..))]);
        module.add_constant(Constant::new(name, Tensor::from_bytes(dtype, shape, bytes).unwrap()));
    }
    assert_eq!(Module::from_text(&module.to_text()).unwrap(), module);
    assert_eq!(open(&saved(&module)).unwrap(), module);
}

#[test]
fn metadata_survives_json() {
    let mut metadata = Module::from_text(&text()).unwrap().metadata().clone();
    metadata.set("a.floats", vec![0.1, f64::NAN, -0.0]);
    assert_eq!(serde_json::from_str::<Metadata>(&serde_json::to_string(&metadata).unwrap()).unwrap(), metadata);
}

#[test]
fn brief_text_says_what_it_left_out() {
    let mut module = Module::new();
    module.add_constant(Constant::new("bulk", Tensor::from_f32([1000], &[1.0; 1000]).unwrap()));
    assert_eq!(module.to_brief_text(), "flowg 1\nconstant @0 \"bulk\" : f32[1000] = omitted\n");
    let error = Module::from_text(&module.to_brief_text()).unwrap_err().to_string();
    assert!(error.starts_with("line 2, column 34: the data of \"bulk\" was left out"), "{error}");
}

#[test]
fn weights_are_checked_across_chunks() {
    let mut module = Module::new();
    for len in [3, (4 << 20) - 256, 0, (4 << 20) + 5] {
        module.add_constant(Constant::new("", Tensor::from_bytes(DType::U8, [len], vec![7; len]).unwrap()));
        assert_eq!(open(&saved(&module)).unwrap(), module);
    }
    let mut file = saved(&module);
    file[6 << 20] ^= 1;
    assert!(open(&file).unwrap_err().cause().contains("weights do not match their checksum"));
}

#[test]
fn any_changed_or_missing_byte_is_noticed() {
    let file = std::fs::read(fixture("v1.fg")).unwrap();
    assert!(is_fg(&file) && !is_fg(b"GGUF"));
    let mut rng = fastrand::Rng::with_seed(2);
    for at in (0..100).chain((100..file.len()).step_by(13)) {
        let mut damaged = file.clone();
        damaged[at] ^= 1 << rng.u8(..8);
        assert!(open(&damaged).is_err(), "byte {at}");
        let cause = open(&file[..at]).unwrap_err().cause().to_owned();
        assert!(cause.contains("truncated") || at == 0, "{cause}");
    }
}

/// Whatever is accepted must be a sound module that runs or refuses.
fn exercise(module: &Module) {
    assert_eq!(&Module::from_text(&module.to_text()).unwrap(), module);
    if let Ok(mut interpreter) = Interpreter::new(module, &Bindings::new()) {
        for (function, width) in [("main", 4), ("everything", 2)] {
            let _ = interpreter.run(function, &[Tensor::from_f32([3, width], &vec![0.5; 3 * width]).unwrap()]);
        }
    }
}

#[test]
fn a_damaged_graph_with_a_good_checksum_never_panics() {
    let file = std::fs::read(fixture("v1.fg")).unwrap();
    let graph_len = usize::from(u16::from_le_bytes([file[16], file[17]]));
    let mut rng = fastrand::Rng::with_seed(3);
    let mut accepted = 0;
    for _ in 0..2000 {
        let mut damaged = file.clone();
        damaged[96 + rng.usize(..graph_len)] = if rng.bool() { rng.u8(..) } else { rng.u8(..4) };
        let checksum = blake3::Hasher::new().update(&damaged[..64]).update(&damaged[96..4096]).finalize();
        damaged[64..96].copy_from_slice(checksum.as_bytes());
        accepted += open(&damaged).map(|module| exercise(&module)).iter().count();
    }
    assert!((1..2000).contains(&accepted));
}

#[test]
fn damaged_text_never_panics() {
    // Without the stated result types, more of the changes get past the parser.
    let bare = |line: &str| match line.split_once(" : ") {
        Some((node, _)) if node.contains('(') && node.contains('%') => node.to_owned(),
        _ => line.to_owned(),
    };
    let original: Vec<char> = text().lines().map(bare).collect::<Vec<_>>().join("\n").chars().collect();
    let inserts = ["", "0", "1", "2", "-1", "N", "K", "9223372036854775807", "(", "\"", "%", "é", "\\", "/0"];
    let mut rng = fastrand::Rng::with_seed(4);
    let mut accepted = 0;
    for _ in 0..5000 {
        let (mut damaged, at) = (original.clone(), rng.usize(..original.len()));
        damaged.splice(at..at + rng.usize(..2), rng.choice(inserts).unwrap().chars());
        accepted += Module::from_text(&String::from_iter(damaged)).map(|module| exercise(&module)).iter().count();
    }
    assert!((1..5000).contains(&accepted));
}

#[test]
fn the_example_in_the_manual_parses() {
    let manual = std::fs::read_to_string(fixture("../../docs/ir.md")).unwrap();
    let example = manual.split("```").find_map(|block| block.strip_prefix("text")).unwrap();
    assert_eq!(Module::from_text(example).unwrap().functions().len(), 1);
}
