//! The weights of an imported model, as values and to be replaced.

use std::cell::RefCell;
use std::rc::Rc;

use flowg_ir::passes::expose_effects;
use flowg_ir::trace::Id;
use flowg_ir::{Constant, DType, Tensor};

use super::model::main_of;
use super::{Evaluator, Model};
use crate::fault::{Fault, Result, fail};
use crate::value::Val;

impl Model {
    fn has_one(&self, weight: &str) -> bool {
        self.module.constants().iter().filter(|constant| constant.name() == weight).count() == 1
    }

    fn weight(&self, name: &str) -> Result<usize> {
        let names = || self.module.constants().iter().map(Constant::name);
        let missing = || Fault::new(format!("`{}` has no weight `{name}`", self.name)).suggest(name, names());
        names().position(|known| known == name).ok_or_else(missing)
    }
}

impl Evaluator {
    pub(super) fn constant_of(&mut self, model: &Model, index: usize) -> Result<Id> {
        if !model.constants.borrow().contains_key(&index) {
            let id = self.trace.constant(model.module.constants()[index].clone())?;
            model.constants.borrow_mut().insert(index, id);
        }
        Ok(model.constants.borrow()[&index])
    }

    /// The model with no weight folded into another constant, so that each can be replaced in all its uses.
    fn unfolded(&mut self, model: &Rc<Model>) -> Result<Rc<Model>> {
        if model.unfolded.get().is_none() {
            let module = self.importing(|e| e.source.import_unfolded(&model.path, &model.sizes).map_err(Fault::new))?;
            let other = module.map(|mut module| {
                let function = main_of(&module).clone();
                let (exposed, mut other) = (expose_effects(&mut module, &function)?, Model::clone(model));
                (other.module, other.exposed, other.constants, other.unfolded) =
                    (module, exposed, RefCell::default(), None.into());
                Ok::<_, Fault>(Rc::new(other))
            });
            _ = model.unfolded.set(other.transpose()?);
        }
        Ok(model.unfolded.get().cloned().flatten().unwrap_or_else(|| model.clone()))
    }

    pub(super) fn weight_of(&mut self, model: &Rc<Model>, name: &str) -> Result<Val> {
        let model = &if model.weight(name).is_ok() { model.clone() } else { self.unfolded(model)? };
        Ok(self.constant_of(model, model.weight(name)?)?.into())
    }

    /// A record of the weights that are floats and have a name of their own.
    pub(crate) fn weights(&mut self, model: &Rc<Model>) -> Result<Val> {
        let (model, mut fields) = (&self.unfolded(model)?, Vec::new());
        for (index, weight) in model.module.constants().iter().enumerate() {
            if weight.ty().dtype().is_float() && model.has_one(weight.name()) {
                fields.push((weight.name(), self.constant_of(model, index)?.into()));
            }
        }
        Val::record(fields)
    }

    /// The model with the fields of a record in place of those weights. It shares its state.
    pub(crate) fn with_weights(&mut self, model: &Rc<Model>, weights: &Val) -> Result<Val> {
        let model = &*self.unfolded(model)?;
        let (changed, record) = (model.clone(), weights.as_record().ok_or_else(|| self.expected("a record", weights))?);
        for (name, value) in record.names.iter().zip(&record.members) {
            let index = model.weight(name)?;
            let wanted = model.module.constants()[index].ty();
            let id = self.declared(value, wanted.dtype())?;
            if !model.has_one(name) {
                fail!("`{}` has several weights `{name}`", model.name);
            } else if self.trace.ty(id) != wanted {
                fail!("`{name}` of `{}` must be {wanted}, but it is {}", model.name, self.describe(value));
            }
            changed.constants.borrow_mut().insert(index, id);
        }
        Ok(Val::Model(changed.into()))
    }

    /// The bytes of a weight as they are stored, a row of them for each of its rows.
    pub(crate) fn stored_bytes(&mut self, model: &Model, name: &str) -> Result<Val> {
        let weight = &model.module.constants()[model.weight(name)?];
        let mut shape = weight.shape();
        shape.pop();
        shape.push(weight.data().len() / shape.iter().product::<usize>().max(1));
        Ok(self
            .trace
            .constant(Constant::new(name, Tensor::from_bytes(DType::U8, shape, weight.data().clone())?))?
            .into())
    }
}
