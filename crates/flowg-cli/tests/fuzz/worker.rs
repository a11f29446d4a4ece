//! The process that tries mutants. It writes each to a file first, so that the one that kills it is kept.

use std::backtrace::Backtrace;
use std::fs;
use std::io::{Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::{FORMATS, File, Reached, files_under, setting};

/// How many accepted mutants are kept, to be mutated further.
const POOL: usize = 400;
/// In a long run, a seed that takes n times as long as this is tried n times less often.
const TURN: Duration = Duration::from_millis(15);

#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) tried: u64,
    pub(crate) accepted: u64,
    pub(crate) compiled: u64,
}

impl Progress {
    pub(crate) fn read(folder: &Path) -> Self {
        let text = fs::read_to_string(folder.join("progress")).unwrap_or_default();
        match text.split_whitespace().flat_map(str::parse).collect::<Vec<_>>()[..] {
            [tried, accepted, compiled] => Self { tried, accepted, compiled },
            _ => Self::default(),
        }
    }

    fn write(&self, file: &mut fs::File) {
        file.rewind().unwrap();
        file.write_all(format!("{} {} {}\n", self.tried, self.accepted, self.compiled).as_bytes()).unwrap();
    }
}

/// Keeps the smallest mutant for each place that panics.
fn keep_panics(mutant: PathBuf) {
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().unwrap();
        let parts: Vec<_> = place.file().trim_end_matches(".rs").rsplit(['/', '\\']).take(3).collect();
        let kept = Path::new("faults").join(format!("{}-{}", parts.join("-").replace('.', "_"), place.line()));
        let (kept, size) =
            (kept.with_extension(mutant.extension().unwrap()), |path| Some(fs::metadata(path).ok()?.len()));
        if size(&kept).is_none_or(|known| size(&mutant).is_some_and(|new| new < known)) {
            let _ = fs::copy(&mutant, &kept);
            let _ = fs::write(kept.with_extension("txt"), format!("{panic}\n{}", Backtrace::force_capture()));
        }
    }));
}

#[test]
#[ignore = "the other tests start it"]
fn work() {
    let name = setting::<String>("FORMAT");
    let Some(format) = FORMATS.iter().find(|format| Some(format.name) == name.as_deref()) else { return };
    let seeds: Vec<File> = files_under("seeds".as_ref()).iter().map(|path| fs::read(path).unwrap()).collect();
    let (mut progress, path) = (Progress::read(".".as_ref()), PathBuf::from(format!("mutant.{}", format.name)));
    let mut log = fs::File::options().write(true).create(true).truncate(false).open("progress").unwrap();
    let (start, seconds) = (Instant::now(), setting::<f64>("SECONDS"));
    let mut rng = Rng::with_seed(setting::<u64>("SEED").unwrap_or(0) << 32 | progress.tried);
    let (mut pool, mut rests) = (Vec::<(usize, File)>::new(), vec![0; seeds.len()]);
    keep_panics(path.clone());
    while seconds.map_or(progress.tried < format.quick, |seconds| start.elapsed().as_secs_f64() < seconds) {
        let (seed, parent) = match rng.choice(&pool).filter(|_| rng.u8(..3) == 0) {
            Some((seed, mutant)) => (*seed, mutant),
            None => rng.choice(seeds.iter().enumerate()).unwrap(),
        };
        if rests[seed] > 0 {
            rests[seed] -= 1;
            continue;
        }
        let mutant = (format.mutate)(&mut rng, parent, &seeds);
        if mutant == *parent {
            continue;
        }
        // Ext4 would flush a file that is truncated and written again.
        let _ = fs::remove_file(&path);
        fs::write(&path, &mutant).unwrap();
        progress.tried += 1;
        progress.write(&mut log);
        let began = Instant::now();
        let reached = catch_unwind(AssertUnwindSafe(|| (format.check)(&mut rng, &path))).unwrap_or(Reached::Refused);
        if seconds.is_some() {
            rests[seed] = (began.elapsed().div_duration_f64(TURN) as u32).min(50);
        }
        progress.accepted += u64::from(reached >= Reached::Accepted);
        progress.compiled += u64::from(reached == Reached::Compiled);
        if reached == Reached::Compiled && mutant.len() < 2 * seeds[seed].len() + 2000 {
            if pool.len() == POOL {
                pool.swap_remove(rng.usize(..POOL));
            }
            pool.push((seed, mutant));
        }
    }
    progress.write(&mut log);
}
