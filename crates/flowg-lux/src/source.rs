//! A program's text, and what it has read. A pipe or a URL is read once, however often the program is compiled.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flowg_io::table::{self, Table};
use flowg_io::video;
use flowg_ir::{Bindings, CustomOp, Module, Tensor};

use crate::Error;

/// The longest source file.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// What a program needs of the rest of flowg.
pub trait Services: Send + Sync {
    /// The graph of the model in a file, with these sizes fixed if it has them.
    fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, String>;

    /// What is wrong with a custom operation's kernel, if anything.
    fn check_kernel(&self, _: &CustomOp) -> Result<(), String> {
        Ok(())
    }
}

#[derive(Default)]
struct Cache {
    files: HashMap<String, flowg_io::Source>,
    tables: HashMap<String, Arc<Table>>,
    /// A video, and its first frame.
    video: Option<(video::Reader, Tensor)>,
}

/// A Lux program that is yet to be compiled.
#[derive(Clone)]
pub struct Source {
    pub(crate) name: String,
    pub(crate) text: Arc<str>,
    pub(crate) folder: PathBuf,
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) regulates: bool,
    services: Option<Arc<dyn Services>>,
    cache: Arc<Mutex<Cache>>,
}

/// UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn read_source(path: &Path) -> Result<String, flowg_io::Error> {
    let refuse = |cause: String| flowg_io::Error::new(path, cause);
    let file = flowg_io::Source::map(path)?;
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().map(|pair| unit(*pair)).collect::<Vec<_>>())
            .map_err(|cause| cause.to_string())
    };
    let text = match &file.bytes()[..] {
        all if all.len() as u64 > MAX_SOURCE_BYTES => Err(format!("it is longer than {MAX_SOURCE_BYTES} bytes")),
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        all => String::from_utf8(all.into()).map_err(|cause| format!("it is not UTF-8: {cause}")),
    };
    text.map_err(refuse)
}

impl Source {
    /// A program that errors call `name`, and whose imports lie in the current folder.
    pub fn new(name: impl Into<String>, text: &str) -> Self {
        let (folder, settings, services, cache) = Default::default();
        Self { name: name.into(), text: text.into(), folder, settings, regulates: true, services, cache }
    }

    /// Reads a file, whose imports lie beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut source = Self::new(path.display().to_string(), &read_source(path)?);
        source.folder = path.parent().map(Path::to_owned).unwrap_or_default();
        Ok(source)
    }

    /// Gives a parameter of `main` that has a default another value.
    #[must_use]
    pub fn with_setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Whether stages run their regulators, as they do at first.
    #[must_use]
    pub fn with_regulators(mut self, regulates: bool) -> Self {
        self.regulates = regulates;
        self
    }

    /// Without these it can import `.fg` files, and no other models.
    #[must_use]
    #[doc(hidden)]
    pub fn with_services(mut self, services: Arc<dyn Services>) -> Self {
        self.services = Some(services);
        self
    }

    /// What errors call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, String> {
        self.services
            .as_ref()
            .map_or_else(|| Module::open(path).map_err(|e| e.to_string()), |own| own.import(path, sizes))
    }

    pub(crate) fn check_kernel(&self, custom: &CustomOp) -> Result<(), String> {
        self.services.as_ref().map_or(Ok(()), |services| services.check_kernel(custom))
    }

    pub(crate) fn fetch(&self, path: &str, afresh: bool) -> Result<flowg_io::Source, flowg_io::Error> {
        if afresh {
            return flowg_io::fetch(path);
        }
        let mut cache = self.cache();
        if !cache.files.contains_key(path) {
            cache.files.insert(path.into(), flowg_io::fetch(path)?);
        }
        Ok(cache.files[path].clone())
    }

    pub(crate) fn table(
        &self,
        file: &flowg_io::Source,
        options: &table::Options,
        afresh: bool,
    ) -> Result<Arc<Table>, flowg_io::Error> {
        if afresh {
            return table::read(file, options).map(Arc::new);
        }
        let (key, mut cache) = (format!("{options:?} {}", file.name()), self.cache());
        if !cache.tables.contains_key(&key) {
            cache.tables.insert(key.clone(), table::read(file, options)?.into());
        }
        Ok(cache.tables[&key].clone())
    }

    /// With the frames in a second.
    pub(crate) fn first_frame(&self, path: &str) -> Result<(Tensor, f64), flowg_io::Error> {
        let mut cache = self.cache();
        if cache.video.is_none() {
            let mut reader = video::Reader::open(path)?;
            let first =
                reader.next().ok_or_else(|| flowg_io::Error::new(Path::new(path), "the video has no frames"))??;
            cache.video = Some((reader, first));
        }
        let (reader, first) = cache.video.as_ref().expect("opened above");
        Ok((first.clone(), f64::from(reader.rate().0) / f64::from(reader.rate().1)))
    }

    pub(crate) fn next_frame(&self) -> Result<Option<Tensor>, flowg_io::Error> {
        self.cache().video.as_mut().and_then(|(reader, _)| reader.next()).transpose()
    }
}
