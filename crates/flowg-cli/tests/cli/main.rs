//! The `flowg` command from end to end, on a small model made here. Needs a Vulkan device.

#[cfg(target_os = "linux")]
mod accidents;
mod architecture;
mod commands;
#[cfg(target_os = "linux")]
mod devices;
mod emitters;
mod energy;
mod gguf;
mod help;
#[cfg(target_os = "linux")]
mod limits;
mod lux;
mod onnx;
mod refusals;
mod rights;
mod stored;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// A folder to run commands in, which starts with `model.gguf`.
struct Desk {
    folder: tempfile::TempDir,
    environment: Vec<(&'static str, &'static str)>,
}

struct Outcome {
    status: Option<i32>,
    out: String,
    err: String,
}

impl Desk {
    fn new() -> Self {
        let desk = Self { folder: tempfile::tempdir().unwrap(), environment: Vec::new() };
        desk.write("model.gguf", gguf::Tiny::default().bytes());
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// Runs `flowg` with the words of `line` as its arguments.
    fn feed(&self, line: &str, input: &str) -> Outcome {
        self.finish(Command::new(env!("CARGO_BIN_EXE_flowg")).args(line.split_whitespace()), input)
    }

    /// Runs a script in which `$FLOWG` is the program.
    #[cfg(target_os = "linux")]
    fn shell(&self, script: &str) -> Outcome {
        self.finish(Command::new("bash").args(["-c", script]).env("FLOWG", env!("CARGO_BIN_EXE_flowg")), "")
    }

    fn finish(&self, command: &mut Command, input: &str) -> Outcome {
        let mut child = command
            .current_dir(self.folder.path())
            .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))
            .env("XDG_DATA_HOME", self.path("data"))
            .envs(self.environment.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Outcome { status: output.status.code(), out, err }
    }

    #[track_caller]
    fn run(&self, line: &str) -> Outcome {
        let outcome = self.feed(line, "");
        assert!(outcome.status == Some(0) && !outcome.err.contains("validation"), "flowg {line}: {}", outcome.err);
        outcome
    }

    #[track_caller]
    fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(line).out).unwrap()
    }

    #[track_caller]
    fn refuses(&self, line: &str, status: i32, cause: &str) {
        let outcome = self.feed(line, "");
        assert!(
            outcome.status == Some(status) && outcome.err.contains(cause),
            "flowg {line}: {:?}, {}",
            outcome.status,
            outcome.err
        );
        assert_eq!(outcome.out, "");
    }
}
