//! The `flowg` command. docs/cli.md is its manual.

mod bench;
mod compile;
mod devices;
mod embed;
mod energy;
mod help;
mod inspect;
mod job;
mod list;
mod options;
mod outputs;
mod perplexity;
mod placing;
mod profile;
mod repl;
mod rights;
mod run;
#[cfg(feature = "server")]
mod serve;
mod signals;
mod speculation;
mod tensors;
mod terminal;
mod tokenize;
mod towers;
mod transcribe;
mod tune;
mod usage;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::usage::Usage;

/// Compiles models and array programs to one typed graph, and runs them on any GPU or the CPU.
///
/// MODEL is a .gguf, .onnx, .pt2, .lux, .jm, .joule, .fg or .fgt file, a Hugging Face checkpoint folder,
/// hf:OWNER/REPO[:TAG|/FILE], or a folder written by `compile --emit spirv`.
#[allow(rustdoc::broken_intra_doc_links, reason = "the brackets are for the terminal")]
#[derive(Parser)]
#[command(name = "flowg", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a model in another format
    Compile(compile::Arguments),
    /// Generate text, compute logits, or run a graph on tensors
    Run(Box<run::Arguments>),
    /// Serve models over HTTP
    #[cfg(feature = "server")]
    Serve(Box<serve::Arguments>),
    /// Write down the words of a recording
    Transcribe(Box<transcribe::Arguments>),
    /// Turn each line of standard input into an embedding, as a JSON list of numbers
    Embed(Box<embed::Arguments>),
    /// Score each line of standard input against a query
    Rerank(Box<embed::Reranking>),
    /// Measure how well a language model predicts a text
    Perplexity(Box<perplexity::Arguments>),
    /// Type Lux line by line, with the values kept on the device
    Repl(repl::Arguments),
    /// Measure a model's speed
    Bench(bench::Arguments),
    /// Search the kernels' parameters on this device, and keep the best for later runs
    Tune(tune::Arguments),
    /// Turn the text on standard input into a JSON list of token ids
    Tokenize(tokenize::Arguments),
    /// Describe a model
    Inspect(inspect::Arguments),
    /// Measure what each class of kernel costs on this machine, in time and energy, and keep that for later runs
    Calibrate {
        /// cpu, vulkan, vulkan:N or a list; auto is the best GPU and cpu
        #[arg(long, value_name = "D", default_value = "auto")]
        device: String,
        /// Threads for the cpu device; each number has a calibration of its own
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
        threads: Option<u16>,
    },
    /// Make a pair of keys: NAME.key, which is secret, and NAME.pub
    Key {
        /// The path of both, without their endings
        name: PathBuf,
    },
    /// Sign an .fg file, in MODEL.sig
    Sign {
        /// The .fg file
        model: PathBuf,
        /// The secret key
        #[arg(long, value_name = "NAME.key")]
        key: PathBuf,
    },
    /// Write a token that gives rights to the files that a key signs
    Grant(rights::Granting),
    /// List the models in the cache of the Hugging Face Hub, with their sizes
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the devices that can run models
    Devices(devices::Arguments),
    /// Print a script that makes a shell complete commands and flags
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn needs_feature(name: &str) -> anyhow::Error {
    anyhow::anyhow!("this build lacks that command; build flowg with the feature `{name}`")
}

fn execute(command: Command) -> anyhow::Result<()> {
    #[cfg(unix)]
    signals::clean_up_on(match command {
        // It lets its answers end first.
        #[cfg(feature = "server")]
        Command::Serve(_) => &[signals::SIGHUP, signals::SIGINT],
        _ => &[signals::SIGHUP, signals::SIGINT, signals::SIGTERM],
    })?;
    #[cfg(windows)]
    signals::clean_up_on_interrupt()?;
    match command {
        Command::Compile(_) if cfg!(not(feature = "compile")) => Err(needs_feature("compile")),
        Command::Repl(_) if cfg!(not(feature = "lux")) => Err(needs_feature("lux")),
        Command::Compile(arguments) => compile::compile(&arguments),
        Command::Run(arguments) => run::run(&arguments),
        #[cfg(feature = "server")]
        Command::Serve(arguments) => serve::serve(&arguments),
        Command::Embed(arguments) => embed::encode(&arguments, None),
        Command::Rerank(reranking) => embed::encode(&reranking.arguments, Some(&reranking.query)),
        Command::Perplexity(arguments) => perplexity::perplexity(&arguments),
        Command::Repl(arguments) => repl::repl(&arguments),
        Command::Bench(arguments) => bench::bench(&arguments),
        Command::Transcribe(arguments) => transcribe::transcribe(&arguments),
        Command::Tune(arguments) => tune::tune(&arguments),
        Command::Tokenize(arguments) => tokenize::tokenize(&arguments),
        Command::Inspect(arguments) => inspect::inspect(&arguments),
        Command::Calibrate { device, threads } => energy::calibrate(&device, threads.map(usize::from)),
        Command::Key { name } => rights::key(&name),
        Command::Sign { model, key } => rights::sign(&model, &key),
        Command::Grant(arguments) => rights::grant(&arguments),
        Command::List { json } => list::list(json),
        Command::Devices(arguments) => devices::devices(&arguments),
        Command::Completions { shell } => help::completions(shell, Arguments::command()),
    }
}

/// Runs the command that these words spell, the first of which is its name, and gives its exit status. It takes the process
/// for its own: it handles signals, and exits by itself after `--help`.
pub fn main(words: impl IntoIterator<Item = OsString>) -> u8 {
    let matches = help::with_examples(Arguments::command()).get_matches_from(words);
    let command = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    // Outputs are checked against the files that the command has read.
    let (result, _) = flowg_ir::files::recording_inputs(|| execute(command));
    let Err(error) = result else { return 0 };
    if terminal::is_closed_pipe(&error) {
        return 0;
    }
    terminal::note(flowg_io::url::masked(&format!("error: {error}")));
    if error.is::<Usage>() { 2 } else { 1 }
}
