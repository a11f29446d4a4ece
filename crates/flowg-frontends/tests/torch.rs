//! The PyTorch importer on one archive and on edits of it. `tests/pytorch` checks the operators against PyTorch.

use std::io::{Cursor, Read, Write};

use flowg_frontends::{General, torch};
use flowg_ir::{Bindings, Interpreter, Module, Tensor};

const SMALL: &[u8] = include_bytes!("../../../fixtures/pytorch/small.pt2");

fn import(file: Vec<u8>) -> Result<Module, String> {
    let general = torch::Source::from_bytes("m.pt2", file.into()).and_then(|source| source.general(&Bindings::new()));
    match general.map_err(|error| error.to_string())? {
        General::Graph(module) => Ok(module),
        General::Undetermined(reason) => Err(reason),
    }
}

/// The archive, compressed, with each member's name and bytes changed.
fn edited(mut edit: impl FnMut(&mut String, &mut Vec<u8>)) -> Vec<u8> {
    let (mut source, mut archive) =
        (zip::ZipArchive::new(Cursor::new(SMALL)).unwrap(), zip::ZipWriter::new(Cursor::new(vec![])));
    for index in 0..source.len() {
        let (mut member, mut bytes) = (source.by_index(index).unwrap(), Vec::new());
        let mut name = String::from_utf8_lossy(member.name_raw()).into_owned();
        member.read_to_end(&mut bytes).unwrap();
        edit(&mut name, &mut bytes);
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(&bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

fn replaced(old: &str, new: &str) -> Vec<u8> {
    edited(|name, bytes| {
        *name = name.replace(old, new);
        if name.ends_with(".json") {
            *bytes = str::from_utf8(bytes).unwrap().replace(old, new).into();
        }
    })
}

#[test]
fn strides_views_and_buffers_have_their_meaning() {
    for file in [SMALL.to_vec(), edited(|_, _| ())] {
        let module = import(file).unwrap();
        let (rows, main) = (&module.symbols()[0], &module.functions()[0]);
        assert_eq!((rows.name(), rows.max(), &*main.outputs()[1].0), ("x_0", Some(8), "total"));
        let mut interpreter = Interpreter::new(&module, &Bindings::new()).unwrap();
        let mut run = |x: &[f32]| {
            let outputs = interpreter.run("main", &[Tensor::from_f32([x.len() / 2, 2], x).unwrap()]).unwrap();
            outputs.iter().map(Tensor::to_f32).collect::<Vec<_>>()
        };
        // The weights are [[1, 3], [2, 4]], and the first column of the product stops at 10.
        assert_eq!(run(&[1.0, 1.0, 5.0, 6.0]), [vec![3.0, 7.0, 10.0, 39.0], vec![113.0, 246.0]]);
        assert_eq!(run(&[1.0, 0.0]), [[1.0, 3.0], [114.0, 249.0]]);
    }
}

#[test]
fn what_cannot_be_read_is_refused_by_name() {
    for (old, new, cause) in [
        ("aten.matmul.", "aten.mystery.", "unsupported operators: aten.mystery.default (at \"matmul\")"),
        ("\"name\": \"max\"", "\"name\": \"most\"", "(aten.clamp_.default): argument \"most\" is not supported"),
        ("\"use_pickle\": false", "\"use_pickle\": true", "tensor \"total\": it is pickled"),
        ("\"storage_offset\": {\"as_int\": 2}", "\"storage_offset\": {\"as_int\": 3}", "does not fit its 24 bytes"),
        ("\"dtype\": 7", "\"dtype\": 99", "element type 99 is not supported"),
        ("\"major\": 8", "\"major\": 9", "version 9 of PyTorch's schema"),
        ("model_weights_config.json", "model.pt", "save it again with PyTorch 2.9 or later"),
        ("models/model.json", "data.pkl", "write the model with torch.export.save"),
        (
            "\"guards_code\": [",
            "\"guards_code\": [\"L['x'].size()[1] > 2\"",
            "only for sizes with L['x'].size()[1] > 2",
        ),
        (
            "\"guards_code\": [",
            "\"guards_code\": [\"L['flat_args'][0].size()[1] / 4 > 0.5\"",
            "exported only for sizes",
        ),
        ("\"guards_code\": [", "\"guards_code\": [\"(L['n'] % 3) == 1\"", "which flowg cannot check"),
    ] {
        let error = import(replaced(old, new)).unwrap_err();
        assert!(error.starts_with("m.pt2: ") && error.contains(cause), "{new}: {error}");
    }
    for operator in ["squeeze", "as_strided"] {
        let file = edited(|name, bytes| {
            if name.ends_with("models/model.json") {
                let mut program: serde_json::Value = serde_json::from_slice(bytes).unwrap();
                let node = &mut program["graph_module"]["graph"]["nodes"][0];
                (node["target"], node["inputs"]) =
                    (format!("torch.ops.aten.{operator}.default").into(), serde_json::json!([]));
                *bytes = program.to_string().into();
            }
        });
        assert!(import(file).unwrap_err().contains("argument \"self\" must be"), "{operator}");
    }
    assert!(import(SMALL[..SMALL.len() / 2].to_vec()).unwrap_err().contains("damaged or cut short"));
}

#[test]
fn a_changed_weight_is_found() {
    let mut archive = zip::ZipArchive::new(Cursor::new(SMALL)).unwrap();
    let name = archive.file_names().flatten().find(|name| name.contains("weights/weight_")).unwrap().to_string();
    let mut file = SMALL.to_vec();
    file[archive.by_name(&name).unwrap().data_start().unwrap() as usize] ^= 1;
    assert!(import(file).unwrap_err().contains("does not match its checksum"));
}

#[test]
fn a_guard_with_a_fraction_is_checked_for_each_size() {
    let file = replaced("\"guards_code\": [", "\"guards_code\": [\"math.ceil(L['x'].size()[0] / 4) == 2\"");
    assert!(import(file.clone()).unwrap_err().contains("math.ceil"));
    let source = torch::Source::from_bytes("m.pt2", file.into()).unwrap();
    for rows in 1..=8 {
        let general = source.general(&Bindings::from_iter([("x_0", rows)]));
        assert_eq!(matches!(general, Ok(General::Graph(_))), rows > 4, "{rows}");
    }
}

/// Each round gives one node another operator, and changes a number.
#[test]
fn no_program_panics() {
    let operators = "add cat clamp_ conv2d diagonal embedding expand flatten gather group_norm index_put layer_norm lstm \
        max max_pool2d narrow pad permute roll scatter select slice sort split squeeze sum topk unfold upsample_nearest2d";
    let (operators, mut rng) = (Vec::from_iter(operators.split_whitespace()), fastrand::Rng::with_seed(11));
    let mut imported = 0;
    for _ in 0..600 {
        let file = edited(|name, bytes| {
            let Some(mut text) = String::from_utf8(bytes.clone()).ok().filter(|_| name.ends_with(".json")) else {
                return;
            };
            let numbers = ["0", "-1", "1", "3", "9223372036854775807", "-9223372036854775808", "4000000000"];
            for (before, end, choices) in [("aten.", '.', &operators[..]), ("\"as_int\": ", '}', &numbers)] {
                let starts: Vec<_> = text.match_indices(before).map(|(at, _)| at + before.len()).collect();
                if let Some(start) = rng.choice(starts).filter(|_| rng.bool()) {
                    text.replace_range(start..start + text[start..].find(end).unwrap(), rng.choice(choices).unwrap());
                }
            }
            *bytes = text.into();
        });
        imported += usize::from(import(file).is_ok());
    }
    assert!((1..600).contains(&imported));
}
