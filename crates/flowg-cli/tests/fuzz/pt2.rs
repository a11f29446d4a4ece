//! `.pt2` archives. Their JSON is changed, and they are packed again.

use std::io::{Cursor, Read, Write};

use fastrand::Rng;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{File, Format, bytes, edge, files, graphs, pick, text};

pub(crate) const FORMAT: Format = Format { name: "pt2", quick: 300, seeds, mutate, check: graphs::check };

const PROGRAM: &str = "models/model.json";
const VALUES: &[&str] = &["null", "[]", "[0]", "true", "\"\"", "\"-Infinity\"", "{\"as_none\":true}", "{\"as_int\":0}"];

type Members = Vec<(String, File)>;

fn unpack(file: &[u8]) -> Option<Members> {
    let mut archive = ZipArchive::new(Cursor::new(file)).ok()?;
    let member = |index| {
        let (mut member, mut bytes) = (archive.by_index(index).ok()?, Vec::new());
        member.read_to_end(&mut bytes).ok()?;
        Some((String::from_utf8_lossy(member.name_raw()).into(), bytes))
    };
    (0..ZipArchive::new(Cursor::new(file)).ok()?.len()).map(member).collect()
}

fn pack(members: &Members, method: CompressionMethod) -> Option<File> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::DEFAULT.compression_method(method);
    for (name, bytes) in members {
        archive.start_file(name, options).ok()?;
        archive.write_all(bytes).ok()?;
    }
    Some(archive.finish().ok()?.into_inner())
}

fn program(members: &mut Members) -> Option<&mut File> {
    members.iter_mut().find(|(name, _)| name.ends_with(PROGRAM)).map(|(_, json)| json)
}

/// The names of the values that some JSON mentions.
fn names(value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => items.iter().flat_map(names).collect(),
        Value::Object(fields) if let Some(argument) = fields.get("arg") => names(argument),
        Value::Object(fields) => fields.values().flat_map(names).collect(),
        _ => value.as_str().map(String::from).into_iter().collect(),
    }
}

/// The program with one output, and only what that needs.
fn slice(program: &Value, output: usize) -> Value {
    let mut program = program.clone();
    let module = &mut program["graph_module"];
    module["module_call_graph"] = json!([]);
    module["signature"]["output_specs"] = json!([module["signature"]["output_specs"][output]]);
    let graph = &mut module["graph"];
    graph["outputs"] = json!([graph["outputs"][output]]);
    let (mut needed, mut nodes) = (names(&graph["outputs"]), Vec::new());
    for node in graph["nodes"].as_array().unwrap().iter().rev() {
        if names(&node["outputs"]).iter().any(|name| needed.contains(name)) {
            needed.extend([names(&node["inputs"]), names(&node["outputs"])].concat());
            nodes.insert(0, json!({"target": node["target"], "inputs": node["inputs"], "outputs": node["outputs"]}));
        }
    }
    needed.extend(names(&graph["inputs"]));
    graph["nodes"] = nodes.into();
    graph["tensor_values"].as_object_mut().unwrap().retain(|name, _| needed.contains(name));
    program
}

/// Each archive and, since a change to a large one seldom meets the node that it would break, a slice for each output.
fn seeds() -> Vec<File> {
    let mut seeds = files("pt2", &["fixtures"]);
    for mut members in seeds.clone().iter().filter_map(|file| unpack(file)) {
        members.retain(|(name, _)| !name.ends_with(".pt"));
        let whole: Value = serde_json::from_slice(program(&mut members).unwrap()).unwrap();
        for output in 0..whole["graph_module"]["graph"]["outputs"].as_array().unwrap().len() {
            *program(&mut members).unwrap() = slice(&whole, output).to_string().into();
            seeds.extend(pack(&members, CompressionMethod::Stored));
        }
    }
    seeds
}

fn nodes(program: &mut Value) -> Option<&mut Vec<Value>> {
    program.pointer_mut("/graph_module/graph/nodes")?.as_array_mut()
}

fn argument(rng: &mut Rng) -> Value {
    match rng.u8(..8) {
        0..3 => json!({"as_int": edge(rng, 1)}),
        3..6 => json!({"as_ints": (0..rng.u8(..5)).map(|_| edge(rng, 1)).collect::<Vec<_>>()}),
        6 => json!({"as_float": pick(rng, &[0.0, -1.0, 0.5, 1e300, 1e-300])}),
        _ => pick(rng, &[json!({"as_none": true}), json!({"as_bool": true}), json!({"as_tensors": []})]).clone(),
    }
}

/// Changes a node's operator or arguments, or the shape of an input.
fn change_graph(rng: &mut Rng, json: &[u8], other: &[u8]) -> Option<File> {
    let [mut own, mut other] = [serde_json::from_slice(json).ok()?, serde_json::from_slice(other).ok()?];
    let donor = nodes(&mut other)?.last()?.clone();
    let input = names(rng.choice(nodes(&mut own)?.iter())?.pointer("/inputs/0")?).pop()?;
    let count = nodes(&mut own)?.len();
    let node = &mut nodes(&mut own)?[rng.usize(..count).max(rng.usize(..count))];
    let inputs = node.get_mut("inputs")?.as_array_mut()?;
    let (at, given) = (rng.usize(..inputs.len().max(1)), donor["inputs"].as_array()?);
    match rng.u8(..10) {
        0 => _ = inputs.pop(),
        1 => inputs.push(json!({"name": rng.choice(given)?["name"], "arg": argument(rng)})),
        2..4 => *inputs.get_mut(at)?.get_mut("arg")? = argument(rng),
        4..6 => {
            let old = inputs.get_mut(at)?.get_mut("arg")?;
            *old = serde_json::from_slice(&text::mutate(rng, old.to_string().as_bytes(), json, VALUES)).ok()?;
        }
        6 | 7 => {
            *inputs = given.clone();
            let tensors = inputs.iter_mut().filter_map(|input| input.pointer_mut("/arg/as_tensor/name"));
            tensors.for_each(|name| *name = input.clone().into());
            node["target"] = donor["target"].clone();
        }
        _ => {
            let meta = own.pointer_mut(&format!("/graph_module/graph/tensor_values/{input}"))?.as_object_mut()?;
            let size = |_| json!({"as_int": if rng.u8(..4) > 0 { rng.i64(0..5) } else { edge(rng, 4) }});
            let sizes: Vec<_> = (0..6).map(size).collect();
            let rank = if rng.bool() { rng.usize(..6) } else { meta.get("sizes")?.as_array()?.len().min(6) };
            meta.extend(["sizes", "strides"].map(|key| (key.into(), sizes[..rank].into())));
            meta.insert("dtype".into(), (*pick(rng, &[7, 7, 7, 1, 4, 5, 6, 8, 12, 13])).into());
        }
    }
    Some(own.to_string().into())
}

fn change(rng: &mut Rng, file: &[u8], other: &[u8]) -> Option<File> {
    let (mut members, mut other) = (unpack(file)?, unpack(other)?);
    let (json, other) = (program(&mut members)?, program(&mut other)?);
    match rng.u8(..20) {
        0..12 => *json = (0..20).find_map(|_| change_graph(rng, json, other))?,
        12..16 => *json = text::mutate(rng, json, other, VALUES),
        16..19 => {
            let configs = members.iter_mut().filter(|(name, _)| name.ends_with("config.json")).collect::<Vec<_>>();
            let (_, config) = rng.choice(configs)?;
            *config = text::mutate(rng, config, config, VALUES);
        }
        _ => return pack(&members, CompressionMethod::Deflated).map(|file| bytes::mutate(rng, &file)),
    }
    pack(&members, CompressionMethod::Stored)
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let other = pick(rng, seeds);
    change(rng, file, other).unwrap_or_else(|| bytes::mutate(rng, file))
}
