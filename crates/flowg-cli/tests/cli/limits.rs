//! Input past a limit of docs/limits.md is refused by name, in 2 GiB of memory and little time.

use std::io::{Cursor, Read, Write};

use onnx_protobuf::{Message, ModelProto, SparseTensorProto, TensorProto};

use crate::Desk;

/// The time is the processor's, and only there to end a runaway.
#[track_caller]
fn refuses_within_bounds(desk: &Desk, line: &str, cause: &str) {
    let outcome = desk.shell(&format!("ulimit -c 0 -v 2097152 -t 20; RAYON_NUM_THREADS=2 exec $FLOWG {line}"));
    assert!(outcome.status == Some(1) && outcome.err.contains(cause), "{line}: {:?}, {}", outcome.status, outcome.err);
}

#[track_caller]
fn refuses_all<B: AsRef<[u8]>>(name: &str, files: impl IntoIterator<Item = (B, &'static str)>) {
    let desk = Desk::new();
    for (file, cause) in files {
        desk.write(name, file);
        refuses_within_bounds(&desk, &format!("compile {name} --emit spirv"), cause);
    }
}

/// Extends a file with a hole, which takes no room.
fn lengthen(desk: &Desk, name: &str, bytes: u64) {
    std::fs::File::options().write(true).open(desk.path(name)).unwrap().set_len(bytes).unwrap();
}

#[test]
fn of_gguf_files() {
    let desk = Desk::new();
    let header =
        |tensors: u64, entries: u64| [*b"GGUF\x03\0\0\0", tensors.to_le_bytes(), entries.to_le_bytes()].concat();
    let entry = |value: &[&[u8]]| [&header(0, 1)[..], &1u64.to_le_bytes(), b"k", &value.concat()].concat();
    let files = [
        (header(65_537, 0), "tensors are more than the limit of 65536"),
        (header(0, 65_537), "entries are more than the limit of 65536"),
        (entry(&[&[9, 0, 0, 0, 0, 0, 0, 0], &(1u64 << 23).to_le_bytes()]), "more than the limit of 4194304"),
        (entry(&[&[8, 0, 0, 0], &(1u64 << 27).to_le_bytes()]), "larger than the limit of 128 MiB"),
        (entry(&[&[9, 0, 0, 0], &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(99)]), "nest more than 8 deep"),
    ];
    for (file, cause) in files {
        desk.write("large.gguf", file);
        lengthen(&desk, "large.gguf", 200 << 20);
        refuses_within_bounds(&desk, "inspect large.gguf", cause);
    }
}

#[test]
fn of_stored_graphs_and_plans() {
    let desk = Desk::new();
    desk.write("large.fg", [*b"\x89FLOWG\r\n", 1u64.to_le_bytes(), (1u64 << 31).to_le_bytes()].concat());
    lengthen(&desk, "large.fg", 4096);
    refuses_within_bounds(&desk, "inspect large.fg", "past the limit");
    std::fs::create_dir(desk.path("large")).unwrap();
    desk.write("large/plan.json", "{");
    lengthen(&desk, "large/plan.json", 257 << 20);
    refuses_within_bounds(&desk, "inspect large", "limit of 256 MiB");
    desk.write("large/plan.json", format!("{{\"format\": {}", "[".repeat(1 << 20)));
    refuses_within_bounds(&desk, "inspect large", "damaged");
}

/// Levels of bodies or custom operations, each of which uses the one before it so many times.
fn tower(is_custom: bool, levels: usize, uses: usize) -> String {
    let mut text = String::from("flowg 1\n");
    for level in 0..=levels {
        let node = |at: usize| match level.checked_sub(1) {
            None => format!("%{} = not(%{at})\n", at + 1),
            Some(inner) if is_custom => format!("%{} = custom(%{at}) @{inner}\n", at + 1),
            Some(inner) => format!("%{} = if(%{at}, %{at}) then=@{inner} else=@0\n", at + 1),
        };
        let nodes: String = (0..uses).map(node).collect();
        let function = format!("function \"f\" {{\n%0 = input \"x\" : bool[]\n{nodes}output \"y\" %{uses}\n}}\n");
        text += &match is_custom {
            _ if level == levels => function,
            true => format!("custom @{level} \"c\" (bool[]) -> (bool[]) {{\n{function}}}\n"),
            false => format!("body @{level} {function}"),
        };
    }
    text
}

#[test]
fn of_the_ir() {
    let input =
        |shape: String| format!("flowg 1\nsymbol N min=0\nfunction \"f\" {{\n%x = input \"x\" : f32[{shape}]\n}}");
    let files = [
        (input(["1"; 33].join(", ")), "limit of 32"),
        (input(format!("{}N{}", "(".repeat(100_000), ")".repeat(100_000))), "128 levels"),
        (input("4294967296, 4294967296".into()), "overflows"),
        (tower(true, 17, 1), "nest more than 16 deep"),
        (tower(false, 33, 1), "nest more than 32 deep"),
        (tower(true, 15, 10), "more than 4194304 nodes"),
        (tower(false, 15, 10), "more than 4194304 nodes"),
        (tower(false, 3, 100), "more than 4194304 nodes"),
    ];
    refuses_all("large.fgt", files);
}

#[test]
fn of_lux() {
    let files = [
        (format!("var s = \"ab\"\n{}", "s = s + s\n".repeat(40)), "more than 16777216 steps"),
        (format!("var s = [1]\n{}", "s = [s, s]\n".repeat(40)), "hold 4194304 values"),
        ("print(unroll(0..1_000_000_000))".into(), "65536"),
        ("var n = sum(arange(3))\nwhile n > 0 { n |= 1 }\nprint(const(n))".into(), "limit of 1048576 iterations"),
        ("print(const(cumsum(ones([2_000_000_000])))[1])".into(), "more than the host has"),
        (format!("print({}1{})", "[".repeat(100_000), "]".repeat(100_000)), "nest more than 200"),
        (" ".repeat((64 << 20) + 1), "longer than 67108864 bytes"),
    ];
    refuses_all("large.lux", files);
}

#[test]
fn of_sparse_and_strided_weights() {
    let sparse = |length: i64| {
        let mut model = ModelProto::parse_from_bytes(&crate::onnx::model("Neg", &["x"])).unwrap();
        let empty = |data_type| Some(TensorProto { data_type, dims: vec![0], ..Default::default() }).into();
        let tensor =
            SparseTensorProto { values: empty(1), indices: empty(7), dims: vec![length], ..Default::default() };
        model.graph.as_mut().unwrap().sparse_initializer.push(tensor);
        model.write_to_bytes().unwrap()
    };
    refuses_all("large.onnx", [(sparse(1 << 30), "limit of 2 GiB"), (sparse(1 << 29), "no memory")]);

    let strided = |length: i64| {
        let small = include_bytes!("../../../../fixtures/pytorch/small.pt2");
        let (mut source, mut archive) =
            (zip::ZipArchive::new(Cursor::new(small)).unwrap(), zip::ZipWriter::new(Cursor::new(vec![])));
        for index in 0..source.len() {
            let (mut member, mut bytes) = (source.by_index(index).unwrap(), Vec::new());
            member.read_to_end(&mut bytes).unwrap();
            if member.name_raw().ends_with(b"weights_config.json") {
                let mut config: serde_json::Value = serde_json::from_slice(&bytes).unwrap();
                let meta = &mut config["config"]["weight"]["tensor_meta"];
                [meta["sizes"], meta["strides"]] =
                    [length, 0].map(|n| serde_json::json!([{"as_int": n}, {"as_int": n}]));
                bytes = config.to_string().into();
            }
            archive
                .start_file(String::from_utf8_lossy(member.name_raw()), zip::write::SimpleFileOptions::DEFAULT)
                .unwrap();
            archive.write_all(&bytes).unwrap();
        }
        archive.finish().unwrap().into_inner()
    };
    refuses_all("large.pt2", [(strided(40_000), "more than 4294967296 bytes"), (strided(30_000), "no memory")]);
}

#[test]
fn of_inputs_and_memory() {
    let desk = Desk::new();
    desk.write("graph.fgt", crate::commands::GRAPH);
    desk.write("large.lux", "print(cumsum(ones([900_000_000]))[5])");
    let jobs = [
        ("tokenize model.gguf < /dev/zero", "limit of 64.00 MiB"),
        ("run graph.fgt --device cpu --random-inputs --dim N=2000000000", "pass the limit"),
        ("run graph.fgt --device cpu --random-inputs --dim N=1000000000", "no memory"),
        ("run large.lux --device cpu --threads 1", "too large for this machine's memory"),
        ("run large.lux --device ref", "more than the host has"),
        ("run model.gguf --device cpu --threads 1 -p a --ctx 100000000", "too large for this machine's memory"),
    ];
    jobs.iter().for_each(|(line, cause)| refuses_within_bounds(&desk, line, cause));
}

#[test]
fn of_a_device_whose_memory_is_the_hosts() {
    let desk = Desk::new();
    desk.write("large.lux", "fn main(x: f32[1]) { sum(cumsum(fill(1.0, [500_000_000]) * x)) }");
    desk.write("x.json", "[1]");
    refuses_within_bounds(&desk, "run large.lux --device vulkan --input x.json", "GiB");
}
