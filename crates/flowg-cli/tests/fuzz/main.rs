//! A mutation fuzzer for every parser, on through the verifier and the compiler. `scripts/fuzz` runs it for longer.
//!
//! Each test starts this program again as a worker, with 2 GiB of memory. The worker notes panics and goes on; when it
//! aborts or hangs, the test notes that and starts another. One file of each distinct fault is kept.

mod bytes;
mod fg;
mod gguf;
mod graphs;
mod languages;
mod lux;
mod mmproj;
mod onnx;
mod plan;
mod pt2;
mod text;
mod worker;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use fastrand::Rng;
use languages::{jmax, joule};
use worker::Progress;

type File = Vec<u8>;

/// How far a file came.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Reached {
    Refused,
    Accepted,
    Compiled,
}

struct Format {
    /// Also the ending of its files.
    name: &'static str,
    /// How many mutants a run without a length tries.
    quick: u64,
    seeds: fn() -> Vec<File>,
    /// Changes a file, perhaps with parts of the seeds.
    mutate: fn(&mut Rng, &[u8], &[File]) -> File,
    /// Loads and compiles the file at this path.
    check: fn(&mut Rng, &Path) -> Reached,
}

const FORMATS: [Format; 10] = [
    gguf::FORMAT,
    mmproj::FORMAT,
    fg::FORMAT,
    graphs::FORMAT,
    lux::FORMAT,
    jmax::FORMAT,
    joule::FORMAT,
    pt2::FORMAT,
    onnx::FORMAT,
    plan::FORMAT,
];

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(format!("FLOWG_FUZZ_{name}")).ok()?.parse().ok()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The files with this ending in these folders of the repository, and in the folder `FLOWG_FUZZ_SEEDS`.
fn files(ending: &str, folders: &[&str]) -> Vec<File> {
    let folders = folders.iter().map(|folder| repository().join(folder)).chain(setting("SEEDS"));
    let paths = folders.flat_map(|folder| files_under(&folder));
    paths.filter(|path| path.extension().is_some_and(|own| own == ending)).map(|path| fs::read(path).unwrap()).collect()
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.usize(..items.len())]
}

/// A number that is likely to lie at an edge, or near `old`.
fn edge(rng: &mut Rng, old: i64) -> i64 {
    match rng.u8(..10) {
        0..3 => rng.i64(-2..6),
        3 => old.wrapping_add(rng.i64(-2..3)),
        4 => *pick(rng, &[old.wrapping_mul(2), old / 2, old.wrapping_neg(), 0]),
        5 => rng.i64(0..300),
        6 => *pick(rng, &[i64::MAX, i64::MIN, i64::MAX - 1, -i64::MAX, i32::MAX.into(), i32::MIN.into(), 1 << 32]),
        _ => ((1 << rng.u8(2..63)) + rng.i64(-1..2)) * if rng.u8(..8) == 0 { -1 } else { 1 },
    }
}

/// Runs a worker until it ends, and says why unless it finished.
fn run_worker(format: &Format, folder: &Path, seconds: Option<f64>) -> Option<String> {
    let mut command = Command::new("sh");
    command.args(["-c", "ulimit -c 0; ulimit -v 2097152; exec \"$@\"", "sh"]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", "worker::work", "--ignored", "--nocapture"]).current_dir(folder);
    command.env("FLOWG_FUZZ_FORMAT", format.name).envs(seconds.map(|left| ("FLOWG_FUZZ_SECONDS", left.to_string())));
    command.envs([("RAYON_NUM_THREADS", "1"), ("MALLOC_ARENA_MAX", "1"), ("RUST_BACKTRACE", "1")]);
    command.env("XDG_CACHE_HOME", folder).env_remove("FLOWG_VALIDATE");
    let log = folder.join("log");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(fs::File::create(&log).unwrap());
    let (mut child, patience) = (command.spawn().unwrap(), Duration::from_secs(setting("PATIENCE").unwrap_or(60)));
    let mut last = (0, Instant::now());
    loop {
        if let Some(status) = child.try_wait().unwrap() {
            return (!status.success()).then(|| format!("{status}\n{}", fs::read_to_string(&log).unwrap_or_default()));
        }
        let tried = Progress::read(folder).tried;
        if tried != last.0 {
            last = (tried, Instant::now());
        } else if last.1.elapsed() > patience {
            child.kill().and_then(|()| child.wait()).unwrap();
            return Some("it hangs".into());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn fuzz(format: &Format) {
    let root = setting("FOLDER").unwrap_or(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("fuzz"));
    let folder = root.join(format.name);
    let _ = fs::remove_dir_all(&folder);
    ["seeds", "faults"].iter().for_each(|name| fs::create_dir_all(folder.join(name)).unwrap());
    let seeds = (format.seeds)();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("seeds/{index:05}")), seed).unwrap();
    }

    let (start, seconds) = (Instant::now(), setting::<f64>("SECONDS"));
    while let Some(death) = run_worker(format, &folder, seconds.map(|all| all - start.elapsed().as_secs_f64())) {
        let (tried, mutant) = (Progress::read(&folder).tried, folder.join(format!("mutant.{}", format.name)));
        let kept = folder.join(format!("faults/death-{tried}.{}", format.name));
        fs::rename(mutant, &kept).unwrap_or_else(|_| panic!("the worker itself failed: {death}"));
        fs::write(kept.with_extension("txt"), death).unwrap();
    }

    let Progress { tried, accepted, compiled } = Progress::read(&folder);
    let (name, seeds, seconds) = (format.name, seeds.len(), start.elapsed().as_secs());
    println!("{name}: {seeds} seeds, {seconds} s, {tried} mutants, {accepted} accepted, {compiled} compiled");
    let mut faults = BTreeMap::new();
    for path in files_under(&folder.join("faults")).into_iter().filter(|path| path.extension().unwrap() == "txt") {
        let lines: Vec<_> = fs::read_to_string(&path).unwrap().lines().take(3).map(String::from).collect();
        faults.insert(path, lines.join(" "));
    }
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(compiled * 20 > tried && accepted < tried, "the mutants are too wild or too tame to show anything");
}

macro_rules! tests {
    ($($name:ident: $module:ident),+) => {
        $(#[test]
        fn $name() {
            fuzz(&$module::FORMAT);
        })+
    };
}

tests!(gguf: gguf, mmproj: mmproj, fg: fg, fgt: graphs, pt2: pt2, onnx: onnx, plan: plan);
tests!(lux: lux, jm: jmax, joule: joule);
