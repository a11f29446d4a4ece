//! Every format, read and written. `fixtures/files/make.py` writes the files that other programs must have made.

#[cfg(feature = "media")]
mod media;
#[cfg(feature = "media")]
mod sound;
mod tables;
mod tensors;

use std::path::Path;

use flowg_io::{Error, Source};

/// What `write` puts in a file of that name.
fn written(name: &str, write: impl FnOnce(&Path) -> Result<(), Error>) -> Source {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join(name)).unwrap();
    Source::new(name, std::fs::read(folder.path().join(name)).unwrap())
}

/// Gives `read` the file cut short and with bytes changed. It may refuse, but never panic or hang.
fn damage(file: &Source, read: impl Fn(&Source) -> bool) {
    let (mut rng, mut refused) = (fastrand::Rng::with_seed(6), 0);
    for round in 0..300 {
        let mut bytes = file.bytes().to_vec();
        let at = rng.usize(..bytes.len());
        match round % 3 {
            0 => bytes.truncate(at),
            1 => bytes[at] = rng.u8(..),
            _ => bytes[at] = bytes[rng.usize(..bytes.len())],
        }
        refused += usize::from(!read(&Source::new(file.name(), bytes)));
    }
    assert!(refused > 0, "no damage to {} was noticed", file.name());
}
