//! Lux, line by line, with the values of earlier lines kept on the device.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;
use flowg_ir::Bindings;
use flowg_lux::{Host, Line, Prompt, Source};
use flowg_runtime::{Device, Model, Session, Workload};

/// What `flowg repl` runs on.
pub(super) struct Repl {
    prompt: Prompt,
    device: Box<dyn Device>,
    session: Option<Box<dyn Session>>,
    /// That of the last line, with the videos that all lines have begun.
    host: Option<Host>,
}

impl Repl {
    /// One with no values yet.
    pub(super) fn new(device: Box<dyn Device>) -> Result<Self> {
        Ok(Self {
            prompt: Prompt::new(flowg_runtime::served(Source::new("input", "")))?,
            device,
            session: None,
            host: None,
        })
    }

    /// Whether more lines must follow before text can run.
    pub(super) fn is_unfinished(text: &str) -> bool {
        Prompt::is_unfinished(text)
    }

    /// What a word may be completed to.
    pub(super) fn completions(&self, word: &str) -> BTreeSet<String> {
        self.prompt.completions(word)
    }

    /// The type of an expression, which is not run.
    pub(super) fn type_of(&mut self, text: &str) -> Result<String> {
        Ok(self.prompt.type_of(text)?)
    }

    /// Runs some lines. If they fail, all values are as they were.
    pub(super) fn run(&mut self, text: &str, console: &mut dyn Write) -> Result<()> {
        let line = self.prompt.compile(text)?;
        match self.perform(&line, console) {
            Ok(outputs) => self.prompt.accept(line, &outputs),
            Err(error) => return Err((self.prompt.reject(line), error).1),
        }
        Ok(())
    }

    fn perform(&mut self, line: &Line, console: &mut dyn Write) -> Result<Vec<flowg_ir::Tensor>> {
        let workload = Workload::new(Model::from_module("input", line.module.clone())).expect("main", Bindings::new());
        let workload = line.sizes.iter().fold(workload, |workload, (name, size)| workload.fix(name, size));
        let session = match &mut self.session {
            Some(session) => session.reload(&workload).map(|()| session)?,
            none => none.insert(self.device.load(&workload, &mut |_, _| ())?),
        };
        let outputs = session.run("main", &line.data)?;
        if let Some(host) = Host::of(line.module.metadata())?.map(Host::allow_writing) {
            let host = self.host.take().into_iter().fold(host, Host::following);
            let host = self.host.insert(host);
            host.perform(outputs.clone(), console)?;
            host.finish()?;
        }
        Ok(outputs)
    }
}
