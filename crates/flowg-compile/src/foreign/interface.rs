//! Checks a kernel's bindings against its operation's types, and numbers those that it uses from zero.

use flowg_ir::{CustomOp, DType, Type};
use naga::valid::{GlobalUse, ModuleInfo};
use naga::{AddressSpace, ArraySize, Handle, Module, ResourceBinding, Scalar, StorageAccess, TypeInner};

pub(super) struct Interface {
    pub(super) buffers: Vec<usize>,
    pub(super) scalars: usize,
    pub(super) shared_bytes: u32,
}

/// Whether a type is nothing but scalars that `accepts` takes, with no gaps between them.
fn is_dense(module: &Module, ty: Handle<naga::Type>, accepts: &dyn Fn(Scalar) -> bool) -> bool {
    let size = |ty: Handle<naga::Type>| module.types[ty].inner.size(module.to_ctx());
    match module.types[ty].inner {
        TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) | TypeInner::Vector { scalar, .. } => accepts(scalar),
        TypeInner::Array { base, stride, .. } => stride == size(base) && is_dense(module, base, accepts),
        TypeInner::Struct { ref members, .. } => (members.iter())
            .try_fold(0, |end, part| {
                (part.offset == end && is_dense(module, part.ty, accepts)).then(|| end + size(part.ty))
            })
            .is_some(),
        _ => false,
    }
}

fn is_open_ended(module: &Module, ty: Handle<naga::Type>) -> bool {
    match &module.types[ty].inner {
        TypeInner::Array { size, .. } => *size == ArraySize::Dynamic,
        TypeInner::Struct { members, .. } => matches!(&members[..], [only] if is_open_ended(module, only.ty)),
        _ => false,
    }
}

fn storage_fault(module: &Module, declared: Handle<naga::Type>, ty: &Type) -> Option<String> {
    let (scalar, name) = match ty.dtype() {
        DType::F32 => (Scalar::F32, "f32"),
        DType::I32 => (Scalar::I32, "i32"),
        _ => (Scalar::U32, "u32"),
    };
    let bytes = ty.elements().as_const().map(|count| (count as u64).saturating_mul(ty.dtype().bytes() as u64));
    let size = u64::from(module.types[declared].inner.size(module.to_ctx()));
    let fits = is_open_ended(module, declared) || bytes.is_some_and(|bytes| size <= bytes.saturating_add(3));
    (!fits || !is_dense(module, declared, &|found| found == scalar))
        .then(|| format!("it holds {ty}, so declare it as array<{name}>"))
}

pub(super) fn fit(
    custom: &CustomOp,
    module: &mut Module,
    info: &ModuleInfo,
    source: &str,
) -> Result<Interface, String> {
    let types: Vec<_> = custom.operands().iter().chain(custom.results()).collect();
    let (operands, symbols) = (custom.operands().len(), super::symbols(custom).len());
    let (mut bound, mut shared_bytes) = (Vec::new(), 0u32);
    for (handle, variable) in module.global_variables.iter() {
        let (usage, size) = (info.get_entry_point(0)[handle], module.types[variable.ty].inner.size(module.to_ctx()));
        let binding = variable.binding.filter(|binding| binding.group == 0).map(|binding| binding.binding as usize);
        let fault = match (variable.space, binding) {
            _ if usage.is_empty() => None,
            (AddressSpace::Private, _) => None,
            (AddressSpace::WorkGroup, _) => {
                shared_bytes = shared_bytes.saturating_add(size);
                None
            }
            (AddressSpace::Storage { .. }, Some(at))
                if at < operands && usage.intersects(GlobalUse::WRITE | GlobalUse::ATOMIC) =>
            {
                Some("it is an operand, which a kernel may not write".into())
            }
            (AddressSpace::Storage { .. }, Some(at)) if at < types.len() => {
                storage_fault(module, variable.ty, types[at])
            }
            (AddressSpace::Uniform, Some(at)) if at == types.len() => {
                let is_integer = |scalar| [Scalar::U32, Scalar::I32].contains(&scalar);
                let fits =
                    size as usize <= (4 * symbols).next_multiple_of(16) && is_dense(module, variable.ty, &is_integer);
                (!fits).then(|| format!("it holds one u32 for each of the operands' {symbols} symbols"))
            }
            _ => Some(format!(
                "group 0 has {} storage bindings, the operands and then the results, and next a uniform of sizes",
                types.len()
            )),
        };
        if let Some(cause) = fault {
            let name = variable.name.as_ref().map_or(String::new(), |name| format!(" {name:?}"));
            let place = match (source, variable.binding) {
                ("", binding) => binding.map_or("its kernel".into(), |at| format!("binding {}", at.binding)),
                _ => format!("kernel:{}", module.global_variables.get_span(handle).location(source).line_number),
            };
            return Err(format!("{place}: the variable{name} does not fit: {cause}"));
        }
        bound.extend(binding.filter(|_| !usage.is_empty()).map(|at| (at, handle)));
    }
    bound.sort_unstable();
    if let Some(result) = (operands..types.len()).find(|result| bound.iter().all(|(at, _)| at != result)) {
        return Err(format!("its kernel never uses binding {result}, which is a result"));
    }
    for (&(at, handle), binding) in bound.iter().zip(0..) {
        let variable = &mut module.global_variables[handle];
        variable.binding = Some(ResourceBinding { group: 0, binding });
        if let AddressSpace::Storage { access } = &mut variable.space {
            *access = if at < operands { StorageAccess::LOAD } else { *access | StorageAccess::LOAD };
        }
    }
    let scalars = if bound.pop_if(|(at, _)| *at == types.len()).is_some() { symbols } else { 0 };
    Ok(Interface { buffers: bound.into_iter().map(|(at, _)| at).collect(), scalars, shared_bytes })
}
