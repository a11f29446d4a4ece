//! The `onnx` format: a model of standard operators, with symbolic sizes kept.

mod composites;
mod graph;
mod nodes;
mod ports;
mod proto;

use std::io::{self, Write};

use flowg_compile::Target;
use flowg_io::PendingFile;
use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Module, Op, ReduceOp, Tensor, UnaryOp};
use onnx_protobuf::tensor_proto::DataLocation;
use onnx_protobuf::{Message, ModelProto, OperatorSetIdProto, TensorProto};

use crate::legal::{Dialect, legalize};
use crate::{Emitter, Error, Output};

/// A protobuf message stays below 2 GiB.
const MOST_BYTES: u64 = i32::MAX as u64;
/// Smaller tensors stay in the model, where shape inference can read them.
const SMALLEST_EXTERNAL: usize = 1024;
/// Each external tensor starts where any system can map it.
const EXTERNAL_ALIGNMENT: usize = 1 << 16;

const DIALECT: Dialect = Dialect {
    name: "onnx",
    symbolic: true,
    has,
    keeps: |op, operands| composites::operator(op, operands).is_some(),
    channels_first: true,
    orders_nan: false,
    drops_updates: false,
    rough_powers: false,
    rough_sines: false,
    fails: true,
};

/// The types that both the standard and ONNX Runtime's CPU kernels take.
fn has(op: &Op, dtype: DType) -> bool {
    use DType::*;
    match op {
        Op::Unary(UnaryOp::Rsqrt) => false,
        Op::Unary(UnaryOp::Erf) => dtype == F32,
        Op::Unary(UnaryOp::Not) | Op::Binary(BinaryOp::And | BinaryOp::Or | BinaryOp::Xor) => true,
        Op::Binary(BinaryOp::Shl | BinaryOp::Shr) => matches!(dtype, U8 | U32 | U64),
        Op::Unary(_) | Op::Binary(_) | Op::Softmax => matches!(dtype, F32 | F64 | I32 | I64 | U32 | U64),
        Op::Compare(CompareOp::Eq | CompareOp::Ne) if dtype == Bool => true,
        Op::Compare(_) => matches!(dtype, F32 | F64 | I32 | I64 | U32 | U64),
        Op::Scatter(Combiner::Replace) => true,
        Op::Scatter(_) => !matches!(dtype, Bool | F16 | BF16),
        // ONNX Runtime reduces integers in f64, which neither wraps nor holds all their bits.
        Op::Reduce { op: ReduceOp::Sum | ReduceOp::Product, .. } => matches!(dtype, F32 | F64),
        Op::Scan { op, .. } if *op != ReduceOp::Sum => false,
        _ => op.is_primitive() && matches!(dtype, F32 | F64 | I32 | I64),
    }
}

pub(crate) struct Onnx;

impl Emitter for Onnx {
    fn name(&self) -> &str {
        DIALECT.name
    }

    fn suffix(&self) -> Option<&str> {
        Some(".out.onnx")
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        write(module, output, MOST_BYTES)
    }
}

fn write(module: &Module, output: Output<'_>, most_bytes: u64) -> Result<(), Error> {
    let mut printed = ports::print(&legalize(module, &DIALECT)?)?;
    printed.tensors.extend(ports::defaults(module));
    let mut model = ModelProto {
        ir_version: if printed.opset > graph::OPSET { 13 } else { 10 },
        opset_import: vec![OperatorSetIdProto { version: printed.opset, ..Default::default() }],
        producer_name: "flowg".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(printed.graph).into(),
        ..Default::default()
    };
    // A tensor's name and shape take less than the 512 bytes that are counted for them.
    let stored = printed.tensors.iter().map(|(name, tensor)| (name.len() + tensor.bytes().len() + 512) as u64);
    let mut external = None;
    if model.compute_size() + stored.sum::<u64>() > most_bytes {
        let path = output.beside(".data");
        let path = path.ok_or_else(|| Error::Stream(io::Error::other("past 2 GiB, onnx needs a file's path")))?;
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.ok_or_else(|| flowg_io::Error::new(&path, "ONNX can name only files whose names are UTF-8"))?;
        external = Some(External { file: PendingFile::create(&path)?, name: name.into(), end: 0 });
    }
    for (name, tensor) in &printed.tensors {
        let mut proto = proto::tensor(name, tensor);
        match &mut external {
            Some(external) if tensor.bytes().len() >= SMALLEST_EXTERNAL => external.add(tensor, &mut proto)?,
            _ => proto.raw_data = tensor.bytes().to_vec(),
        }
        model.graph.mut_or_insert_default().initializer.push(proto);
    }
    output.write_with(external.map(|external| external.file), |mut out| Ok(model.write_to_writer(&mut out)?))
}

/// The file of a model's large tensors.
struct External {
    file: PendingFile,
    name: String,
    end: usize,
}

impl External {
    fn add(&mut self, tensor: &Tensor, proto: &mut TensorProto) -> Result<(), Error> {
        let (start, length) = (self.end.next_multiple_of(EXTERNAL_ALIGNMENT), tensor.bytes().len());
        let write = |out: &mut dyn Write| out.write_all(&vec![0; start - self.end]).and(out.write_all(tensor.bytes()));
        self.file.append(write)?;
        self.end = start + length;
        proto.data_location = DataLocation::EXTERNAL.into();
        let entries = [("location", self.name.clone()), ("offset", start.to_string()), ("length", length.to_string())];
        proto.external_data = entries.map(|(key, value)| proto::entry(key, value)).into();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use flowg_ir::{Builder, Constant};

    use super::*;

    #[test]
    fn past_the_limit_large_tensors_lie_beside_the_model() {
        let mut module = Module::new();
        let mut b = Builder::new(&mut module, "main");
        let tensors = [1.0, 2.0].map(|value| Tensor::from_f32([300], &[value; 300]).unwrap());
        for (name, tensor) in ["a", "b"].into_iter().zip(&tensors) {
            let value = b.constant(Constant::new(name, tensor.clone())).unwrap();
            b.output(name, value);
        }
        let function = b.finish().unwrap();
        module.add_function(function).unwrap();

        let folder = tempfile::tempdir().unwrap();
        write(&module, Output::Path(&folder.path().join("m.onnx")), 2000).unwrap();
        let model = ModelProto::parse_from_bytes(&std::fs::read(folder.path().join("m.onnx")).unwrap()).unwrap();
        assert_eq!(model.graph.initializer.len(), 2);
        for (proto, tensor) in model.graph.initializer.iter().zip(&tensors) {
            let [file, offset, length] = [0, 1, 2].map(|index| &proto.external_data[index].value);
            let data = std::fs::read(folder.path().join(file)).unwrap();
            assert_eq!(data[offset.parse().unwrap()..][..length.parse().unwrap()], **tensor.bytes());
        }
    }
}
