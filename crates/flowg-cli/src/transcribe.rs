//! `flowg transcribe`.

use anyhow::{Result, bail};
use flowg_llm::{SpeechModel, SpeechOptions};

use crate::job::Job;
use crate::terminal::{note, write_text};
use crate::usage::Usage;

/// The longest recording. An hour takes 230 MB at Whisper's rate.
const MOST_HOURS: u32 = 12;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    job: Job,
    /// A recording in WAV, FLAC, MP3, Ogg Vorbis or AAC; - is standard input
    sound: String,
    /// The spoken language, such as de or German [default: the one that the first 30 seconds sound like]
    #[arg(long, value_name = "LANGUAGE", help_heading = "Speech")]
    language: Option<String>,
    /// A text that the recording seems to follow, whose names and style guide the words
    #[arg(long, value_name = "TEXT", help_heading = "Speech")]
    prompt: Option<String>,
    /// Write the words in English
    #[arg(long, help_heading = "Speech")]
    translate: bool,
    /// Write each phrase on a line, after the seconds at which it starts and ends
    #[arg(long, help_heading = "Speech")]
    timestamps: bool,
}

pub(crate) fn transcribe(Arguments { job, sound, language, prompt, translate, timestamps }: &Arguments) -> Result<()> {
    if job.execution.ctx.is_some() {
        bail!(Usage("--ctx is for language models".into()));
    }
    let source = flowg_io::fetch(sound)?;
    let model = SpeechModel::new(job.execution.open()?)?;
    let options = SpeechOptions::new().translate(*translate).timestamps(*timestamps);
    let options = language.iter().fold(options, SpeechOptions::language);
    let options = prompt.iter().fold(options, SpeechOptions::prompt);
    // A mistyped option is told before a long recording is read.
    model.transcription(&[], &options)?;
    let samples = flowg_io::sound::read(&source, model.rate(), MOST_HOURS)?;
    let mut transcription = model.transcription(&samples, &options)?;
    job.execute(&model.workload(), |session| {
        let mut is_first = true;
        while let Some(phrase) = transcription.next_phrase(session)? {
            if *timestamps {
                write_text(&format!("{:.2}\t{:.2}\t{}\n", phrase.start, phrase.end, phrase.text.trim()))?;
            } else {
                write_text(if std::mem::take(&mut is_first) { phrase.text.trim_start() } else { &phrase.text })?;
            }
        }
        if !timestamps {
            write_text("\n")?;
        }
        if let (None, Some(code)) = (language, transcription.language()) {
            note(format!("the language is {code}; --language names another"));
        }
        Ok(())
    })
}
