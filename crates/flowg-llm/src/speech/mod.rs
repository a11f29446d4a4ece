//! Speech to text, by Whisper's sequential rule for recordings of any length.

mod rules;

use std::collections::VecDeque;

use flowg_frontends::whisper::Speech;
use flowg_ir::Bindings;
use flowg_runtime::{Model, Session, Workload};

use crate::model::{finite, floats, ints, only};
use crate::{Error, Result, Tokenizer};

/// A model that writes down speech. One session of its workload serves any number of recordings, one after another.
///
/// ```no_run
/// use flowg_llm::{SpeechModel, SpeechOptions};
/// use flowg_runtime::Model;
///
/// let model = SpeechModel::new(Model::load("hf:openai/whisper-tiny")?)?;
/// let samples = flowg_io::sound::read(&flowg_io::Source::map("talk.wav".as_ref())?, model.rate(), 1)?;
/// let mut job = model.transcription(&samples, &SpeechOptions::new().language("de"))?;
/// let mut session = flowg_runtime::select("auto")?.load(&model.workload(), &mut |_, _| ())?;
/// while let Some(phrase) = job.next_phrase(&mut *session)? {
///     println!("{:.2}: {}", phrase.start, phrase.text);
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SpeechModel {
    model: Model,
    speech: Speech,
    tokenizer: Tokenizer,
}

/// What is asked of a transcription. What is not set here is as the model's `generation_config.json` says.
#[derive(Clone, Debug, Default)]
pub struct SpeechOptions {
    language: Option<String>,
    prompt: String,
    translates: bool,
    has_timestamps: bool,
}

impl SpeechOptions {
    /// Nothing but the model's own settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the spoken language, by its code or in English, so that it is not detected.
    #[must_use]
    pub fn language(self, language: impl Into<String>) -> Self {
        Self { language: Some(language.into()), ..self }
    }

    /// Gives a text that the recording seems to follow, whose names and style guide each window. Only as much of its
    /// end counts as fills half of a window's tokens.
    #[must_use]
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }

    /// Asks for the words in English.
    #[must_use]
    pub fn translate(self, translates: bool) -> Self {
        Self { translates, ..self }
    }

    /// Asks for phrases even of a recording that fits one window, and is otherwise one phrase.
    #[must_use]
    pub fn timestamps(self, has_timestamps: bool) -> Self {
        Self { has_timestamps, ..self }
    }
}

/// Some words, and when they were spoken.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Phrase {
    /// The second at which they start.
    pub start: f64,
    /// The second at which they end.
    pub end: f64,
    /// The words, with the space that parts them from those before.
    pub text: String,
    /// Their tokens, with those of the timestamps.
    pub tokens: Vec<u32>,
    /// The frame at which their window starts.
    pub seek: usize,
    /// The mean log probability of that window's tokens.
    pub mean_logprob: f64,
    /// The probability, as the model sees it, that nobody speaks in that window.
    pub no_speech: f64,
}

/// What the model makes of a window.
struct Heard {
    said: Vec<usize>,
    mean_logprob: f64,
    no_speech: f64,
}

impl SpeechModel {
    /// Whether `model` says that it is one.
    pub fn recognizes(model: &Model) -> bool {
        Speech::is_claimed(model.metadata())
    }

    /// Checks that `model` is a model of speech with a tokenizer.
    pub fn new(model: Model) -> Result<Self> {
        let refuse = |cause: &dyn std::fmt::Display| Error::Model(format!("{}: {cause}", model.name()));
        if !Self::recognizes(&model) {
            return Err(refuse(&"it is no model of speech, such as hf:openai/whisper-tiny"));
        }
        let speech = Speech::read(model.metadata()).map_err(|cause| refuse(&cause))?;
        let tokenizer = Tokenizer::from_metadata(model.metadata()).map_err(|cause| refuse(&cause))?;
        let tokenizer = tokenizer.ok_or_else(|| refuse(&"it has no tokenizer.json"))?;
        Ok(Self { model, speech, tokenizer })
    }

    /// The samples in a second of what it hears.
    pub fn rate(&self) -> u32 {
        self.speech.rate as u32
    }

    /// What to load for it.
    pub fn workload(&self) -> Workload {
        let functions = [Speech::PEAK, Speech::ENCODE, Speech::DECODE].into_iter();
        functions.fold(Workload::new(self.model.clone()), |workload, name| workload.expect(name, Bindings::new()))
    }

    fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::Input(format!("{}: {cause}", self.model.name()))
    }

    /// The tokens of the language and of the task, where the prompt has them.
    fn asked(&self, options: &SpeechOptions) -> Result<(Option<usize>, Option<usize>)> {
        let speech = &self.speech;
        let (language, task) = match &options.language {
            None => (speech.language, speech.task),
            Some(name) if let Some(token) = speech.language_token(name) => {
                (Some(token), speech.task.or(speech.transcribe))
            }
            Some(name) if speech.languages.is_empty() && Speech::language_code(name) == "en" => {
                (speech.language, speech.task)
            }
            Some(name) => {
                let codes = Vec::from_iter(speech.languages.iter().map(|(code, _)| &**code)).join(" ");
                let known = if codes.is_empty() { "en" } else { &codes };
                return Err(self.refusal(format!("it does not know the language {name:?}, only {known}")));
            }
        };
        match speech.translate {
            None if options.translates => Err(self.refusal("it cannot translate")),
            translate => Ok((language, if options.translates { translate } else { task })),
        }
    }

    /// The tokens that stand before each window's own.
    fn prefix(&self, prompt: &str) -> Result<Vec<usize>> {
        if prompt.trim().is_empty() {
            return Ok(Vec::new());
        }
        let opener = self.tokenizer.control_token("<|startofprev|>");
        let opener = opener.ok_or_else(|| self.refusal("it takes no prompt, since it has no token <|startofprev|>"))?;
        let ids = crate::prompt::encoded(&self.tokenizer, &format!(" {}", prompt.trim()), false)?;
        let kept = &ids[ids.len().saturating_sub((self.speech.positions / 2).saturating_sub(1))..];
        Ok([opener].iter().chain(kept).map(|&id| id as usize).collect())
    }

    /// Checks a recording, which is one channel at the model's [rate](Self::rate), and what is asked of it.
    pub fn transcription<'a>(&'a self, samples: &'a [f32], options: &SpeechOptions) -> Result<Transcription<'a>> {
        let (speech, (language, task)) = (&self.speech, self.asked(options)?);
        if let Some(index) = samples.iter().position(|sample| !sample.is_finite()) {
            return Err(Error::Input(format!("sample {index} of the recording is not finite")));
        }
        // Silence fills a first window up. An empty recording has no words.
        let frames = if samples.is_empty() { 0 } else { (samples.len() / speech.hop).max(speech.frames) };
        let has_timestamps = options.has_timestamps || speech.has_timestamps || frames > speech.frames;
        if has_timestamps && speech.no_timestamps.is_none() {
            return Err(self.refusal("timestamps, and so long recordings, need its \"no_timestamps_token_id\""));
        }
        let (prefix, (peak, seek, ready)) = (self.prefix(&options.prompt)?, Default::default());
        Ok(Transcription { model: self, samples, frames, prefix, language, task, has_timestamps, peak, seek, ready })
    }
}

/// The job of writing down one recording. It needs its session to itself only during a call.
pub struct Transcription<'a> {
    model: &'a SpeechModel,
    samples: &'a [f32],
    frames: usize,
    /// The prompt's tokens.
    prefix: Vec<usize>,
    language: Option<usize>,
    task: Option<usize>,
    has_timestamps: bool,
    /// The greatest value of the whole spectrogram, once it is known.
    peak: Option<f32>,
    /// The frame at which the next window starts.
    seek: usize,
    ready: VecDeque<Phrase>,
}

impl Transcription<'_> {
    /// The code of the spoken language, once it is known.
    pub fn language(&self) -> Option<&str> {
        self.model.speech.languages.iter().find(|&&(_, token)| Some(token) == self.language).map(|(code, _)| &**code)
    }

    /// The next phrase, or `None` after the last.
    pub fn next_phrase(&mut self, session: &mut dyn Session) -> Result<Option<Phrase>> {
        while self.ready.is_empty() && self.seek < self.frames {
            self.transcribe_window(session)?;
        }
        Ok(self.ready.pop_front())
    }

    fn frames_from(&self, start: usize) -> usize {
        (self.frames - start).min(self.model.speech.frames)
    }

    /// The inputs for the window at a frame. Frames are centred on their times, and the recording is mirrored at its ends.
    fn window(&self, start: usize) -> Result<Vec<flowg_ir::Tensor>> {
        let Speech { frame, hop, frames, .. } = self.model.speech;
        let last = self.samples.len().max(frames * hop) - 1;
        let sample = |index: usize| {
            let mirrored = last.abs_diff(last.abs_diff((start * hop + index).abs_diff(frame / 2)));
            self.samples.get(mirrored).copied().unwrap_or(0.0)
        };
        let samples = Vec::from_iter((0..(frames - 1) * hop + frame).map(sample));
        Ok(vec![floats(&[samples.len()], &samples)?, ints(&[], &[self.frames_from(start) as i32])?])
    }

    fn peak(&mut self, session: &mut dyn Session) -> Result<f32> {
        let mut peak = self.peak.unwrap_or(f32::MIN);
        for start in (0..self.frames).step_by(self.model.speech.frames).take_while(|_| self.peak.is_none()) {
            let found = only(Some(session.run(Speech::PEAK, &self.window(start)?)?))?;
            peak = found.to_f32().into_iter().fold(peak, f32::max);
        }
        Ok(*self.peak.insert(peak))
    }

    fn decode(&self, session: &mut dyn Session, token: usize, position: usize) -> Result<Vec<f32>> {
        let inputs = [ints(&[1], &[token as i32])?, ints(&[1], &[position as i32])?];
        let logits = only(Some(session.run(Speech::DECODE, &inputs)?))?;
        if logits.elements() != self.model.speech.vocabulary {
            return Err(Error::Model(format!("{}: its logits do not suit its vocabulary", self.model.model.name())));
        }
        Ok(finite(logits)?.to_f32())
    }

    /// Decodes the window that was encoded last.
    fn listen(&mut self, session: &mut dyn Session) -> Result<Heard> {
        let speech = &self.model.speech;
        let (mut logits, mut position) = (self.decode(session, speech.start, 0)?, 1);
        let languages = speech.languages.iter().map(|&(_, token)| token);
        self.language = self.language.or_else(|| rules::likeliest(&logits, languages));
        if !self.prefix.is_empty() {
            for (index, token) in self.prefix.iter().copied().chain([speech.start]).enumerate() {
                (logits, position) = (self.decode(session, token, index)?, index + 1);
            }
        }
        // In each of Whisper's vocabularies, the token for no speech stands just before the one for no timestamps.
        let silence = speech.no_timestamps.and_then(|token| token.checked_sub(1));
        let no_speech = silence.map_or(0.0, |token| rules::logprob(&logits, token).exp());
        let untimed = speech.no_timestamps.filter(|_| !self.has_timestamps);
        for token in [self.language, self.task, untimed].into_iter().flatten() {
            (logits, position) = (self.decode(session, token, position)?, position + 1);
        }
        let most = speech.positions.saturating_sub(position).min(speech.most_tokens.unwrap_or(usize::MAX));
        let (mut said, mut total) = (Vec::new(), 0.0);
        while said.len() < most {
            let (token, logprob) = rules::choose(speech, logits, &said, self.has_timestamps);
            total += logprob;
            if token == speech.end {
                break;
            }
            logits = self.decode(session, token, position + said.len())?;
            said.push(token);
        }
        Ok(Heard { mean_logprob: total / (said.len() + 1) as f64, said, no_speech })
    }

    fn transcribe_window(&mut self, session: &mut dyn Session) -> Result<()> {
        let mut inputs = self.window(self.seek)?;
        inputs.push(floats(&[], &[self.peak(session)?])?);
        session.submit(Speech::ENCODE, &inputs)?;
        let Heard { said, mean_logprob, no_speech } = self.listen(session)?;
        let SpeechModel { speech, tokenizer, .. } = self.model;

        let (phrases, resume) = rules::phrases(speech, &said, self.frames_from(self.seek));
        let second =
            |frame: usize| ((self.seek + frame) * speech.hop).min(self.samples.len()) as f64 / speech.rate as f64;
        // The bytes of a character may lie on both sides of a timestamp.
        let (mut decoder, mut written) = (tokenizer.decoder(), Vec::new());
        for (frames, tokens) in phrases {
            let words = tokens.iter().filter(|&&token| token < rules::first_timestamp(speech));
            let text = words.map(|&token| decoder.push(token as u32)).collect();
            let (start, end) = (second(frames.start), second(frames.end));
            let tokens = tokens.iter().map(|&token| token as u32).collect();
            written.push(Phrase { start, end, text, tokens, seek: self.seek, mean_logprob, no_speech });
        }
        if let Some(last) = written.last_mut() {
            last.text += &decoder.finish();
        }
        self.ready.extend(written.into_iter().filter(|phrase| !phrase.text.is_empty()));
        self.seek += resume;
        Ok(())
    }
}
