//! The examples that `--help` shows, and completions for shells.

use std::io::Write;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;

const FIRST_STEPS: &[&str] = &[
    "run hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "run model.onnx --input x.npy --output-dir out",
    "compile model.gguf --emit wgsl",
];

/// Each is shown by the command that it starts with.
const EXAMPLES: &[&str] = &[
    "compile model.gguf --emit fg",
    "compile model.onnx --emit stablehlo --dim batch=8 -o model.mlir",
    "compile model.pt2 --emit spirv --target vulkan",
    "run model.gguf",
    "run model.gguf -p \"Why is the sky blue?\" -n 200 --temp 0",
    "run model.gguf --image cat.jpg -p \"What is in this picture?\"",
    "run model.onnx --input pixels=cat.png --output-dir out --output-format json",
    "run program.lux --device cpu --receipt receipt.json",
    "serve model.gguf --port 8080 --api-key KEY",
    "serve model.gguf hf:sentence-transformers/all-MiniLM-L6-v2 hf:openai/whisper-tiny network.onnx",
    "transcribe hf:openai/whisper-tiny talk.mp3",
    "transcribe hf:openai/whisper-small talk.wav --language de --translate --timestamps",
    "embed hf:sentence-transformers/all-MiniLM-L6-v2 < texts.txt",
    "rerank hf:cross-encoder/ms-marco-MiniLM-L6-v2 \"How tall is Everest?\" < passages.txt",
    "perplexity model.gguf text.txt --ctx 512",
    "repl --device vulkan",
    "bench model.gguf -p 512 -n 128",
    "bench model.onnx --dim batch=32 --json",
    "tune model.gguf",
    "tokenize model.gguf < text.txt",
    "inspect model.onnx --json",
    "inspect model.gguf --placement --max-device-memory 4G",
    "calibrate --device vulkan",
    "key author",
    "sign report.fg --key author.key",
    "grant --key owner.key --to author.pub --allow-read data --expires 30d -o author.token",
    "list --json",
    "devices --json",
    "devices --check",
    "completions bash > ~/.local/share/bash-completion/completions/flowg",
    "completions fish > ~/.config/fish/completions/flowg.fish",
];

fn listed<'a>(examples: impl Iterator<Item = &'a &'a str>) -> String {
    examples.fold("Examples:".into(), |text, example| format!("{text}\n  flowg {example}"))
}

pub(crate) fn with_examples(command: Command) -> Command {
    command.after_help(listed(FIRST_STEPS.iter())).mut_subcommands(|command| {
        let own = listed(EXAMPLES.iter().filter(|example| example.split(' ').next() == Some(command.get_name())));
        command.after_help(own)
    })
}

pub(crate) fn completions(shell: Shell, mut command: Command) -> Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "flowg", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
