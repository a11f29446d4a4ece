//! The loop that runs a model of speech. It decodes one recording at a time, since samples take far more memory than a file.

use std::sync::mpsc::Receiver;

use flowg_io::Source;
use flowg_llm::{Error, Phrase, SpeechModel, SpeechOptions};
use flowg_runtime::Session;
use tokio::sync::mpsc::UnboundedSender;

use super::form::Upload;
use crate::admission::Place;
use crate::jobs::Failures;
use crate::log::Log;
use crate::meter::Consumption;
use crate::refusal::{Checked, Refusal};

/// The longest recording. An hour takes 230 MB at Whisper's rate.
const MOST_HOURS: u32 = 4;

pub(super) struct Job {
    pub(super) file: Upload,
    pub(super) options: SpeechOptions,
    /// It closes when the client leaves.
    pub(super) events: UnboundedSender<Checked<Event>>,
    pub(super) place: Place,
}

pub(super) enum Event {
    Phrase(Phrase),
    Done { seconds: f64, language: Option<String> },
}

/// Sends the phrases, and gives the last event.
fn transcribe(model: &SpeechModel, session: &mut dyn Session, job: &Job) -> Result<Event, Error> {
    let samples = flowg_io::sound::read(&Source::new("the upload", job.file.bytes.to_vec()), model.rate(), MOST_HOURS);
    let samples = samples.map_err(|cause| Error::Input(cause.to_string()))?;
    let (mut transcription, mut pace) = (model.transcription(&samples, &job.options)?, job.place.meter.pace());
    while !job.events.is_closed()
        && let Some(phrase) = transcription.next_phrase(session)?
    {
        pace.tokens(phrase.tokens.len());
        _ = job.events.send(Ok(Event::Phrase(phrase)));
    }
    let seconds = samples.len() as f64 / f64::from(model.rate());
    Ok(Event::Done { seconds, language: transcription.language().map(String::from) })
}

/// Runs until nobody can send a job any more, or the device is lost.
pub(super) fn work(
    model: &SpeechModel,
    session: &mut dyn Session,
    queue: Receiver<Job>,
    log: &Log,
) -> Result<(), Error> {
    let (mut failures, mut consumption) = (Failures::default(), Consumption::of(session));
    for job in queue.iter().filter(|job| !job.events.is_closed()) {
        let outcome = transcribe(model, session, &job);
        consumption.share(session, [(&job.place.meter, 1)]);
        let (last, outcome) = match outcome {
            Ok(done) => (Ok(done), Ok(())),
            Err(cause @ Error::Input(_)) => {
                (Err(Refusal::of_field("file", format!("cannot be used: {cause}"))), Err(cause))
            }
            Err(cause) => {
                job.place.meter.fail();
                (Err(Refusal::failed(&cause)), Err(cause))
            }
        };
        drop(job.place);
        _ = job.events.send(last);
        failures.outlive(outcome, log)?;
    }
    Ok(())
}
