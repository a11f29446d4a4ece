//! The kernels of custom operations. Whatever their language, naga reads and validates them, and writes them again with
//! bounds checks, so that no driver sees a user's code as it came.

mod interface;

use std::panic::{AssertUnwindSafe, catch_unwind};

use flowg_ir::{CustomKernel, CustomOp, Dim, MetadataValue};
use naga::back::{spv, wgsl};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ShaderStage};

/// The most bytes of a kernel.
const MAX_BYTES: usize = 1 << 20;
/// The attributes that count the threads along each axis.
const THREADS: [&str; 3] = ["threads", "threads_y", "threads_z"];

/// A custom operation's kernel. The buffers that it uses are bindings 0, 1 and so on; its sizes, if used, come next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Foreign {
    /// Its SPIR-V, with the entry point `main`.
    pub spirv: Vec<u32>,
    /// Its WGSL.
    pub wgsl: String,
    pub(crate) workgroup: [u32; 3],
    pub(crate) shared_bytes: u32,
    /// For each binding, its place among the operands and then the results.
    pub(crate) buffers: Vec<usize>,
    /// How many of the operation's symbols it takes: all or none.
    pub(crate) scalars: usize,
}

/// The symbols that a use binds, in order, each with the operand and the axis that give it.
pub(crate) fn symbols(custom: &CustomOp) -> Vec<(&str, [usize; 2])> {
    let mut symbols = Vec::<(&str, _)>::new();
    for (operand, ty) in custom.operands().iter().enumerate() {
        for (axis, name) in ty.shape().iter().enumerate().filter_map(|(axis, dim)| Some((axis, dim.as_symbol()?))) {
            symbols.extend(symbols.iter().all(|(known, _)| *known != name).then_some((name, [operand, axis])));
        }
    }
    symbols
}

/// The threads along each axis, over the operation's own symbols.
pub(crate) fn threads(custom: &CustomOp) -> Result<[Dim; 3], String> {
    let first = custom.results().first().ok_or("it has no result")?;
    let types = || custom.operands().iter().chain(custom.results());
    let is_known = |name: &str| types().flat_map(|ty| ty.shape()).any(|dim| dim.symbols().contains(name));
    let [x, y, z] = [0, 1, 2].map(|axis| {
        let count = match custom.attributes().get(THREADS[axis]) {
            None => return Ok(if axis == 0 { first.elements() } else { 1.into() }),
            Some(MetadataValue::Int(count)) => Some(Dim::from(*count)),
            Some(MetadataValue::Text(text)) => text.parse().ok(),
            Some(_) => None,
        };
        let is_sound =
            |count: &Dim| count.as_const().is_none_or(|n| n >= 0) && count.symbols().into_iter().all(is_known);
        count
            .filter(is_sound)
            .ok_or(format!("{:?} must be a count, or an expression of its types' symbols", THREADS[axis]))
    });
    Ok([x?, y?, z?])
}

fn read(kernel: &CustomKernel) -> Result<(Module, &str), String> {
    let too_long = || format!("its kernel is longer than {MAX_BYTES} bytes");
    match kernel {
        CustomKernel::Wgsl(source) if source.len() > MAX_BYTES => Err(too_long()),
        CustomKernel::SpirV(words) if 4 * words.len() > MAX_BYTES => Err(too_long()),
        CustomKernel::Wgsl(source) => {
            let module = naga::front::wgsl::parse_str(source);
            Ok((module.map_err(|error| error.emit_to_string_with_path(source, "kernel"))?, source))
        }
        CustomKernel::SpirV(words) => {
            let module = naga::front::spv::Frontend::new(words.iter().copied(), &Default::default()).parse();
            Ok((module.map_err(|error| format!("its SPIR-V cannot be read: {error}"))?, ""))
        }
        _ => Err("its kernel is in an unknown language".into()),
    }
}

fn validate(module: &Module, source: &str) -> Result<ModuleInfo, String> {
    let info = Validator::new(ValidationFlags::all(), Capabilities::empty()).validate(module);
    info.map_err(|error| match source {
        "" => {
            let causes =
                std::iter::successors(Some(error.as_inner() as &dyn std::error::Error), |cause| cause.source());
            causes.fold("its SPIR-V is not valid".into(), |text, cause| format!("{text}: {cause}"))
        }
        _ => error.emit_to_string_with_path(source, "kernel"),
    })
}

fn translate(custom: &CustomOp) -> Result<Foreign, String> {
    threads(custom)?;
    let (module, source) = read(custom.kernel().ok_or("it has no kernel")?)?;
    let info = validate(&module, source)?;
    if !matches!(&module.entry_points[..], [only] if only.stage == ShaderStage::Compute) {
        return Err("its kernel must have one entry point, for the compute stage".into());
    }
    let settled = naga::back::pipeline_constants::process_overrides(&module, &info, None, &Default::default());
    let (module, info) = settled.map_err(|cause| format!("its kernel's overrides need defaults: {cause}"))?;
    let mut module = module.into_owned();
    let interface::Interface { buffers, scalars, shared_bytes } = interface::fit(custom, &mut module, &info, source)?;
    module.entry_points[0].name = "main".into();
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    let info = validate(&module, source)?;

    let checked = BoundsCheckPolicy::ReadZeroSkipWrite;
    let bounds_check_policies = BoundsCheckPolicies { index: checked, buffer: checked, ..Default::default() };
    let flags = spv::WriterFlags::empty();
    let options = spv::Options { lang_version: (1, 3), flags, bounds_check_policies, ..Default::default() };
    Ok(Foreign {
        spirv: spv::write_vec(&module, &info, &options, None).map_err(|cause| cause.to_string())?,
        wgsl: wgsl::write_string(&module, &info, wgsl::WriterFlags::empty()).map_err(|cause| cause.to_string())?,
        workgroup: module.entry_points[0].workgroup_size,
        shared_bytes,
        buffers,
        scalars,
    })
}

impl Foreign {
    pub(crate) fn of(custom: &CustomOp) -> Result<Self, String> {
        if cfg!(not(feature = "kernels")) {
            return Err("this build reads no custom kernels; build flowg with the feature `kernels`".into());
        }
        // naga's reader of SPIR-V takes some of the format's rules for granted.
        let foreign = catch_unwind(AssertUnwindSafe(|| translate(custom)));
        foreign.unwrap_or_else(|_| Err("its kernel is malformed".into())).map_err(|cause| cause.trim_end().into())
    }
}

/// Says what is wrong with a custom operation's kernel or with how it is launched, as compiling for a GPU would.
pub fn check_kernel(custom: &CustomOp) -> Result<(), String> {
    Foreign::of(custom).map(drop)
}
