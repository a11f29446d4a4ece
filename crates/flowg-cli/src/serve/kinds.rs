//! Serving the models that generate no text.

use anyhow::{Result, bail};
use flowg_llm::{Encoder, EncoderJob, SpeechModel, VisionTower};
use flowg_runtime::{Device, Model};
use flowg_serve::{Graph, Service};

use crate::options::Execution;
use crate::terminal::note;

/// Among several models, `--ctx` is meant for the language models, and only shortens an encoder's texts.
pub(super) fn add_encoder(
    service: &mut Service<'_>,
    execution: &Execution,
    name: &str,
    model: Model,
    is_alone: bool,
) -> Result<()> {
    let mut encoder = Encoder::new(model)?;
    if let Some(tokens) = execution.ctx.filter(|tokens| is_alone || tokens.get() < encoder.most_tokens()) {
        encoder = encoder.with_most_tokens(tokens.get())?;
    }
    let job = EncoderJob::new(&encoder, encoder.most_tokens());
    let (device, session) = execution.load(job.workload(), None)?;
    let kind = if encoder.is_reranker() { "scores of pairs" } else { "embeddings of texts" };
    note(format!("{name}: {kind} of {} tokens on {}", encoder.most_tokens(), device.id));
    Ok(service.add_encoder(name, encoder, job, session)?)
}

pub(super) fn add_speech_model(
    service: &mut Service<'_>,
    execution: &Execution,
    name: &str,
    model: Model,
) -> Result<()> {
    let model = SpeechModel::new(model)?;
    let (device, session) = execution.load(&model.workload(), None)?;
    note(format!("{name}: transcripts on {}", device.id));
    Ok(service.add_speech_model(name, model, session)?)
}

pub(super) fn add_graph(service: &mut Service<'_>, execution: &Execution, name: &str, model: Model) -> Result<()> {
    if VisionTower::recognizes(&model) {
        bail!("{}: it is a vision tower; name it with --mmproj, behind its language model", model.name());
    }
    let placer = execution.placer(None)?;
    let device = placer.info().id;
    let graph = Graph::new(model, Box::new(placer))?;
    let graph = execution.authority.max_joules(None).into_iter().fold(graph, Graph::with_max_joules);
    let batching = if graph.is_batched() { "in batches" } else { "one request at a time" };
    note(format!("{name}: tensors, {batching}, on {device}"));
    Ok(service.add_graph(name, graph)?)
}
