//! Loading a model, and running a graph.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

use flowg_llm::LanguageModel;
use flowg_runtime::{Model, Placer, Runner};

use crate::error::{FlowgStatus, Result, bad_input, given, guarded, slice, text};
use crate::generate::Generator;
use crate::tensor::{FlowgTensor, FlowgTensors};

pub(crate) enum Loaded {
    Graph(Box<Mutex<Runner>>),
    Language(Box<Generator>),
}

/// A model on a device. Any number of threads may use it at once.
pub struct FlowgModel {
    pub(crate) loaded: Loaded,
    inputs: FlowgTensors,
    outputs: FlowgTensors,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl FlowgModel {
    fn load(source: &str, placer: Placer) -> Result<Self> {
        let (model, mut inputs, mut outputs) = (Model::load(source)?, FlowgTensors::default(), FlowgTensors::default());
        if LanguageModel::recognizes(&model) {
            return Ok(Self { loaded: Loaded::Language(Generator::load(model, &placer)?.into()), inputs, outputs });
        }
        let runner = Runner::new(model, None, Box::new(placer))?;
        runner.inputs().iter().filter(|it| !it.has_default).for_each(|it| inputs.push(&it.name, it.ty.as_ref(), &[]));
        runner.outputs().iter().for_each(|(name, ty)| outputs.push(name, ty.as_ref(), &[]));
        Ok(Self { loaded: Loaded::Graph(Box::new(runner.into())), inputs, outputs })
    }
}

/// Loads any model that the command takes, on a device such as "cpu", or on "auto" if `device` is null. `threads` is for
/// "cpu", where 0 means one for each core. On failure `*model` is null.
///
/// # Safety
/// The strings are null, or end with a zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowg_load(
    source: *const c_char,
    device: *const c_char,
    threads: usize,
    model: Option<&mut MaybeUninit<Option<Box<FlowgModel>>>>,
) -> FlowgStatus {
    guarded(|| {
        let model = given(model, "model")?.write(None);
        // SAFETY: as the caller has promised.
        let (source, device) = unsafe { (given(text(source, "source")?, "source")?, text(device, "device")?) };
        let placer = Placer::named(device.unwrap_or("auto"), Some(threads).filter(|&threads| threads > 0))?;
        FlowgModel::load(source, placer).map(|loaded| *model = Some(loaded.into()))
    })
}

/// Frees a model that no thread is using. Null is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_free(model: Option<Box<FlowgModel>>) {
    guarded(|| {
        drop(model);
        Ok(())
    });
}

/// The inputs that a run needs. They belong to the model. A language model has none.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_inputs(model: Option<&FlowgModel>) -> Option<&FlowgTensors> {
    Some(&model?.inputs)
}

/// The outputs, as far as they are known before a run. They belong to the model.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_outputs(model: Option<&FlowgModel>) -> Option<&FlowgTensors> {
    Some(&model?.outputs)
}

/// Runs a graph on `count` inputs, in any order. Free `*outputs` with `flowg_tensors_free`; on failure it is null.
///
/// # Safety
/// So many tensors lie at `inputs`, and their pointers are valid for their lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn flowg_run(
    model: Option<&FlowgModel>,
    inputs: *const FlowgTensor,
    count: usize,
    outputs: Option<&mut MaybeUninit<Option<Box<FlowgTensors>>>>,
) -> FlowgStatus {
    guarded(|| {
        let outputs = given(outputs, "outputs")?.write(None);
        let Loaded::Graph(runner) = &given(model, "model")?.loaded else {
            return Err(bad_input("it is a language model; use flowg_generate"));
        };
        // SAFETY: as the caller has promised.
        let inputs =
            unsafe { slice(inputs, count, "inputs")?.iter().map(|input| input.copied()).collect::<Result<Vec<_>>>()? };
        let mut tensors = FlowgTensors::default();
        for (name, datum) in lock(runner).run(&inputs, &mut std::io::stdout())? {
            datum.tensors().iter().for_each(|tensor| tensors.push(&name, Some(&tensor.ty()), tensor.bytes()));
        }
        *outputs = Some(tensors.into());
        Ok(())
    })
}
