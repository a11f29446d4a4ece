//! Embeddings of texts, and scores of pairs.

use std::sync::Arc;

use flowg_ir::Tensor;
use flowg_llm::EncoderJob;
use flowg_runtime::{Device, Session};
use pyo3::prelude::*;

use crate::arrays;
use crate::errors::Result;
use crate::source::{Placing, Source};
use crate::threads::{Shared, interruptibly, lock};

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Encoder {
    model: Arc<flowg_llm::Encoder>,
    loaded: Shared<(EncoderJob, Box<dyn Session>)>,
    #[pyo3(get)]
    device: String,
}

#[pymethods]
impl Encoder {
    #[new]
    fn new(py: Python<'_>, source: &Source, placing: Placing, most_tokens: Option<usize>) -> Result<Self> {
        let model = source.0.clone();
        interruptibly(py, move || {
            let model = most_tokens
                .into_iter()
                .try_fold(flowg_llm::Encoder::new(model)?, flowg_llm::Encoder::with_most_tokens)?;
            let job = EncoderJob::new(&model, model.most_tokens());
            let session = placing.placer()?.load(job.workload(), &mut |_, _| ())?;
            Ok(Self { model: model.into(), device: session.receipt().device, loaded: Shared::new((job, session)) })
        })
    }

    #[getter]
    fn width(&self) -> usize {
        self.model.width()
    }

    fn prompt(&self, name: &str) -> Result<&str> {
        Ok(self.model.prompt(name)?)
    }

    /// A row for each text: its embedding, or its scores against `query`.
    fn run<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        query: Option<String>,
        prompt: Option<String>,
    ) -> Result<Bound<'py, PyAny>> {
        let (model, loaded) = (self.model.clone(), self.loaded.get().clone());
        let rows = interruptibly(py, move || {
            let tokenize = |text: &String| match &query {
                Some(query) => model.pair(query, text, prompt.as_deref()),
                None => model.text(text, prompt.as_deref()),
            };
            let inputs = texts.iter().map(tokenize).collect::<std::result::Result<Vec<_>, _>>()?;
            let (job, session) = &mut *lock(&loaded);
            Ok(Tensor::from_f32([texts.len(), model.width()], &job.run(&mut **session, &inputs)?.concat())?)
        })?;
        Ok(arrays::to_python(py, rows.into())?)
    }
}
