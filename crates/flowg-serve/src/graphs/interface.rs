//! What a served graph takes and gives.

use flowg_io::Datum;
use flowg_ir::{Bindings, Tensor, Type};
use flowg_rights::Effect;
use flowg_runtime::{Error, Input, Model, Runner, Signature};

use crate::refusal::{Checked, Refusal};

/// The bytes of one request's outputs.
pub(super) const MOST_OUTPUT_BYTES: usize = 256 << 20;

pub(super) type Named = Vec<(String, Tensor)>;

/// What a request asks the model's thread to run.
pub(super) enum Task {
    /// The inputs of the model's dynamic graph, in their order, and the sizes that they imply.
    Dynamic(Vec<Tensor>, Bindings),
    /// Inputs that need a graph of their own, or that the model will refuse in its own words.
    Specialized(Vec<(String, Datum)>),
}

pub(super) struct Interface {
    pub(super) model: Model,
    pub(super) function: String,
    /// Those that clients give.
    pub(super) inputs: Vec<Input>,
    /// Those whose types are known before a run.
    pub(super) outputs: Vec<(String, Type)>,
    /// That of the model's dynamic graph, if it has one that takes just these inputs.
    pub(super) signature: Option<Signature>,
}

/// The bytes of those outputs whose shapes the sizes decide.
pub(super) fn bytes_of<'t>(outputs: impl IntoIterator<Item = &'t Type>, sizes: &Bindings) -> usize {
    let bytes = |ty: &Type| {
        let mut lengths = ty.shape().iter().map(|dim| usize::try_from(dim.eval(sizes).ok()?).ok());
        lengths.try_fold(ty.dtype().bytes(), |bytes, length| Some(bytes.saturating_mul(length?)))
    };
    outputs.into_iter().filter_map(bytes).fold(0, usize::saturating_add)
}

pub(super) fn too_large() -> String {
    format!("the outputs would pass the limit of {MOST_OUTPUT_BYTES} bytes; send smaller inputs")
}

impl Interface {
    pub(super) fn new(model: Model, runner: &Runner) -> Result<Self, Error> {
        if let Some(effect) = model.effects()?.iter().find(|effect| matches!(effect, Effect::Write(_))) {
            let cause = "a served program gives its results, and writes no files";
            return Err(Error::Input(format!("{}: it would {effect}, but {cause}", model.name())));
        }
        let outputs = runner.outputs().iter().filter_map(|(name, ty)| Some((name.clone(), ty.clone()?))).collect();
        let (function, inputs, signature) =
            (runner.function().into(), runner.inputs().into(), runner.signature().cloned());
        Ok(Self { model, function, inputs, outputs, signature })
    }

    fn dynamic(&self, given: &Named) -> Option<(Vec<Tensor>, Bindings)> {
        let signature = self.signature.as_ref().filter(|signature| signature.inputs.len() == given.len())?;
        let find =
            |(name, _): &(String, Type)| given.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor.clone());
        let inputs = signature.inputs.iter().map(find).collect::<Option<Vec<_>>>()?;
        let sizes = signature.bind(&inputs, &Bindings::new()).ok()?;
        let is_within =
            |symbol: &flowg_ir::Symbol| sizes.get(symbol.name()).is_none_or(|size| symbol.check(size).is_ok());
        self.model.symbols().iter().all(is_within).then_some((inputs, sizes))
    }

    pub(super) fn output_bytes(&self, sizes: &Bindings) -> usize {
        bytes_of(self.outputs.iter().map(|(_, ty)| ty), sizes)
    }

    pub(super) fn task(&self, given: Named) -> Checked<Task> {
        if let Some((name, _)) = given.iter().find(|(name, _)| self.inputs.iter().all(|input| input.name != *name)) {
            let known = Vec::from_iter(self.inputs.iter().map(Input::to_string)).join(", ");
            return Err(Refusal::bad(format!(
                "there is no input {:?}; the model takes ({known})",
                format!("{name:.100}")
            )));
        }
        match self.dynamic(&given) {
            Some((_, sizes)) if self.output_bytes(&sizes) > MOST_OUTPUT_BYTES => Err(Refusal::bad(too_large())),
            Some((inputs, sizes)) => Ok(Task::Dynamic(inputs, sizes)),
            None => Ok(Task::Specialized(given.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())),
        }
    }
}
