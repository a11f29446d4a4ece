//! ONNX models, changed field by field.

use fastrand::Rng;
use flowg_emit::{Output, Registry, Target};
use flowg_ir::Module;
use onnx_protobuf::tensor_shape_proto::Dimension;
use onnx_protobuf::{AttributeProto, GraphProto, Message, ModelProto, TensorProto, ValueInfoProto};

use crate::{File, Format, bytes, edge, files, graphs, pick};

pub(crate) const FORMAT: Format =
    Format { name: "onnx", quick: 300, seeds: || [built(), files("onnx", &[])].concat(), mutate, check: graphs::check };

const FLOATS: [f32; 10] = [0.0, -1.0, 0.5, 1.0, 2.0, 1e-30, 1e9, 3e38, f32::NAN, f32::NEG_INFINITY];

/// What the ONNX emitter makes of the fixtures.
pub(crate) fn built() -> Vec<File> {
    let emit = |text: File| {
        let (module, mut file) = (Module::from_text(str::from_utf8(&text).ok()?).ok()?, Vec::new());
        Registry::new().find("onnx")?.emit(&module, &Target::portable(), Output::Stream(&mut file)).ok().map(|()| file)
    };
    files("fgt", &["fixtures/emitters"]).into_iter().filter_map(emit).collect()
}

fn change_list<T: Clone>(rng: &mut Rng, list: &mut Vec<T>, mut new: impl FnMut(&mut Rng) -> T) {
    let at = rng.usize(..list.len().max(1));
    match rng.u8(..8) {
        _ if list.is_empty() => list.push(new(rng)),
        0 => _ = list.remove(at),
        1 => list.insert(at, new(rng)),
        2 if rng.u8(..3) == 0 => list.clear(),
        2 | 3 => list.fill(new(rng)),
        _ => list[at] = new(rng),
    }
}

fn change_tensor(rng: &mut Rng, tensor: &mut TensorProto) {
    match rng.u8(..6) {
        0 => tensor.data_type = rng.i32(0..27),
        1 => change_list(rng, &mut tensor.dims, |rng| edge(rng, 1)),
        _ if tensor.raw_data.len() >= 8 && tensor.data_type == 7 => {
            *rng.choice(tensor.raw_data.as_chunks_mut().0).unwrap() = edge(rng, 1).to_le_bytes();
        }
        _ if !tensor.raw_data.is_empty() => *rng.choice(&mut tensor.raw_data).unwrap() = rng.u8(..),
        _ if !tensor.float_data.is_empty() => change_list(rng, &mut tensor.float_data, |rng| *pick(rng, &FLOATS)),
        _ => change_list(rng, &mut tensor.int64_data, |rng| edge(rng, 1)),
    }
}

fn change_attribute(rng: &mut Rng, attribute: &mut AttributeProto, other: &GraphProto) -> Option<()> {
    if let Some(graph) = attribute.g.as_mut() {
        return change_graph(rng, graph, other);
    } else if let Some(tensor) = attribute.t.as_mut() {
        change_tensor(rng, tensor);
    } else if !attribute.s.is_empty() {
        attribute.s = bytes::mutate(rng, &attribute.s);
    }
    (attribute.i, attribute.f) = (edge(rng, attribute.i), *pick(rng, &FLOATS));
    change_list(rng, &mut attribute.ints, |rng| edge(rng, 1));
    change_list(rng, &mut attribute.floats, |rng| *pick(rng, &FLOATS));
    Some(())
}

fn dims(port: &mut ValueInfoProto) -> Option<&mut Vec<Dimension>> {
    Some(&mut port.type_.as_mut()?.mut_tensor_type().shape.mut_or_insert_default().dim)
}

fn dimension(rng: &mut Rng) -> Dimension {
    let mut dim = Dimension::new();
    match rng.u8(..4) {
        0 => dim.set_dim_param(pick(rng, &["N", "M", "", "N + 1"]).to_string()),
        1 => dim.set_dim_value(rng.i64(0..3)),
        _ => dim.set_dim_value(edge(rng, 3)),
    }
    dim
}

/// An input becomes a stored tensor, so that the importer knows the axes, sizes or scales that it gives.
fn store_input(rng: &mut Rng, graph: &mut GraphProto, index: usize) -> Option<()> {
    let port = &mut graph.input[index];
    let dims: Vec<_> = dims(port)?.iter().map(Dimension::dim_value).collect();
    let count = dims.iter().try_fold(1i64, |count, &dim| count.checked_mul(dim)).filter(|&count| count <= 64)?;
    let data_type = port.type_.tensor_type().elem_type;
    let mut tensor = TensorProto { name: port.name.clone(), data_type, dims, ..Default::default() };
    for _ in 0..count {
        let number = if rng.u8(..3) > 0 { rng.i64(0..4) } else { edge(rng, 2) };
        match data_type {
            1 => tensor.float_data.push(*pick(rng, &FLOATS)),
            7 => tensor.int64_data.push(number),
            11 => tensor.double_data.push(number as f64),
            _ => tensor.int32_data.push(number as i32),
        }
    }
    graph.input.remove(index);
    graph.initializer.push(tensor);
    Some(())
}

fn change_graph(rng: &mut Rng, graph: &mut GraphProto, other: &GraphProto) -> Option<()> {
    let ports = graph.input.iter().map(|port| &port.name).chain(graph.initializer.iter().map(|tensor| &tensor.name));
    let names: Vec<_> =
        ports.chain(graph.node.iter().flat_map(|node| &node.output)).chain([&String::new()]).cloned().collect();
    let (node, donor) = (rng.choice(&mut graph.node)?, rng.choice(&other.node)?);
    match rng.u8(..24) {
        0..5 => rng.choice(&mut node.attribute).and_then(|attribute| change_attribute(rng, attribute, other))?,
        5..7 => {
            let mut attribute = rng.choice(&donor.attribute)?.clone();
            if rng.bool() {
                change_attribute(rng, &mut attribute, other);
            }
            node.attribute.retain(|own| own.name != attribute.name);
            node.attribute.extend(Some(attribute).filter(|_| rng.u8(..4) > 0));
        }
        7 => {
            (node.op_type, node.domain, node.attribute) =
                (donor.op_type.clone(), donor.domain.clone(), donor.attribute.clone())
        }
        8 | 9 => change_list(rng, &mut node.input, |rng| pick(rng, &names).clone()),
        10 => change_list(rng, &mut node.output, |rng| pick(rng, &["", "extra"]).to_string()),
        11 => {
            let mut last = donor.clone();
            last.input.iter_mut().for_each(|input| input.clone_from(pick(rng, &names)));
            last.output.iter_mut().for_each(|output| output.push_str(&names.len().to_string()));
            rng.choice(&mut graph.output)?.name = last.output.first()?.clone();
            graph.node.push(last);
        }
        12..15 => rng.choice(&mut graph.input).and_then(dims).map(|dims| change_list(rng, dims, dimension))?,
        15..18 => {
            let (old, new) = (
                rng.choice(&mut graph.input).and_then(dims).and_then(|dims| rng.choice(dims.clone()))?,
                dimension(rng),
            );
            graph
                .input
                .iter_mut()
                .filter_map(dims)
                .flatten()
                .filter(|dim| **dim == old)
                .for_each(|dim| *dim = new.clone());
        }
        18 => {
            let (old, new) = (rng.choice(&graph.input)?.type_.tensor_type().elem_type, rng.i32(0..27));
            let types = graph.input.iter_mut().filter_map(|port| port.type_.as_mut()).map(|ty| ty.mut_tensor_type());
            types.filter(|ty| ty.elem_type == old).for_each(|ty| ty.elem_type = new);
        }
        19..21 => rng.choice(&mut graph.initializer).map(|tensor| change_tensor(rng, tensor))?,
        _ => (rng.usize(..2)..graph.input.len()).rev().for_each(|index| _ = store_input(rng, graph, index)),
    }
    Some(())
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let Some(mut model) = ModelProto::parse_from_bytes(file).ok().filter(|_| rng.u8(..12) > 0) else {
        return bytes::mutate(rng, file);
    };
    // Neighbours among the seeds are likely to use the same operator.
    let near = seeds.iter().position(|seed| seed == file).filter(|_| rng.u8(..3) > 0);
    let other = near.map_or(rng.usize(..seeds.len()), |at| (at + rng.usize(..20)).saturating_sub(10) % seeds.len());
    let other = ModelProto::parse_from_bytes(&seeds[other]).unwrap();
    let graph = model.graph.mut_or_insert_default();
    for _ in 0..rng.u8(1..4) {
        (0..5).find_map(|_| change_graph(rng, graph, &other.graph));
    }
    if rng.u8(..4) > 0 {
        graph.output.iter_mut().for_each(|port| port.type_.clear());
    }
    if let Some(opset) = model.opset_import.first_mut().filter(|_| rng.u8(..8) == 0) {
        opset.version = rng.i64(0..28);
    }
    model.write_to_bytes().unwrap()
}
