//! A Lux program that runs for a window, one run at a time.

use std::io::Write;

use flowg_ir::Tensor;
use flowg_lux::{ErrorKind, Host, Program, Window};

use crate::{Call, Error, Result, Session, live};

/// How a run for a window ended.
pub enum Frame {
    /// With the outputs that [`Window::contents`] takes.
    Shown(Vec<Tensor>),
    /// With a failed check or an `ask`, which other input may mend.
    Halted(String),
}

/// A call whose widgets are left to a window, and not drawn in the terminal.
pub struct Windowed<'c> {
    call: &'c Call,
    host: Host,
    /// The program, if it reads a video.
    video: Option<&'c Program>,
    has_run: bool,
}

impl Call {
    /// Prepares it for a window.
    #[doc(hidden)]
    pub fn windowed(&self) -> Result<Windowed<'_>> {
        let host = self.host()?.ok_or_else(|| Error::Input("only a Lux program has a window".into()))?;
        host.check_repeatable()?;
        host.window().check()?;
        let video = self.program.as_ref().and_then(|own| own.program.as_ref()).filter(|x| x.reads_frames());
        Ok(Windowed { call: self, host: host.allow_writing().windowed(), video, has_run: false })
    }
}

impl Windowed<'_> {
    /// The widgets.
    pub fn window(&self) -> &Window {
        self.host.window()
    }

    /// Runs it once, and does its other input and output. After a video's last frame it gives none.
    pub fn run(&mut self, session: &mut dyn Session, console: &mut dyn Write) -> Result<Option<Frame>> {
        let mut inputs = self.call.inputs().to_vec();
        let has_run = std::mem::replace(&mut self.has_run, true);
        if let Some(video) = self.video.filter(|_| has_run) {
            let Some(data) = video.next_data()? else { return Ok(None) };
            inputs.splice(inputs.len() - data.len().., data);
        }
        let (outputs, printed) = live::run(&self.host, session, (self.call.function(), &inputs), console)?;
        self.call.workload().model.check_rights()?;
        let shown = outputs.iter().skip(self.host.results()).cloned().collect();
        Ok(Some(match self.host.conclude((outputs, printed), console) {
            Ok(outcome) => {
                outcome.request.map_or(Frame::Shown(shown), |x| Frame::Halted(format!("it asks for data: {x}")))
            }
            Err(error) if error.kind() == ErrorKind::Check => Frame::Halted(error.to_string()),
            Err(error) => return Err(error.into()),
        }))
    }

    /// Completes the videos that it has written.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.host.finish()?)
    }
}
