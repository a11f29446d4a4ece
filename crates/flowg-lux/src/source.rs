//! A program's text, and what it has read. A pipe or a URL is read once, however often the program is compiled,
//! and a file again whenever it has changed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use flowg_io::table::{self, Table};
use flowg_io::video;
use flowg_ir::{Bindings, CustomOp, Module, Tensor};

use crate::Error;
use crate::syntax::Language;

/// The longest source file.
const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// Why a service failed.
pub type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What a program needs of the rest of flowg.
pub trait Services: Send + Sync {
    /// The graph of the model in a file, with these sizes fixed if it has them.
    fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, Cause>;

    /// The same with its weights as the file has them, if [`Self::import`] folds some into others.
    fn import_unfolded(&self, _: &Path, _: &Bindings) -> Result<Option<Module>, Cause> {
        Ok(None)
    }

    /// What is wrong with a custom operation's kernel, if anything.
    fn check_kernel(&self, _: &CustomOp) -> Result<(), Cause> {
        Ok(())
    }
}

/// What tells that a regular file has changed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    node: u64,
}

impl Stamp {
    pub(crate) fn of(path: &str) -> Option<Self> {
        let metadata = std::fs::metadata(path).ok().filter(|metadata| metadata.is_file() && path != "-")?;
        #[cfg(unix)]
        let node = std::os::unix::fs::MetadataExt::ino(&metadata);
        #[cfg(not(unix))]
        let node = 0;
        Some(Self { len: metadata.len(), modified: metadata.modified().ok(), node })
    }
}

struct Fetched {
    file: flowg_io::Source,
    stamp: Option<Stamp>,
    /// By their encoding and options.
    tables: HashMap<(Option<String>, table::Options), Arc<Table>>,
}

#[derive(Default)]
struct Cache {
    /// By their whole path or URL.
    files: HashMap<String, Fetched>,
    /// A video, and its first frame.
    video: Option<(video::Reader, Tensor)>,
}

/// A program in Lux, JMax or Joule that is yet to be compiled.
#[derive(Clone)]
pub struct Source {
    pub(crate) name: String,
    pub(crate) text: Arc<str>,
    pub(crate) language: Language,
    pub(crate) folder: PathBuf,
    /// Its file, if it has one.
    pub(crate) path: Option<PathBuf>,
    pub(crate) settings: Vec<(String, String)>,
    pub(crate) regulates: bool,
    services: Option<Arc<dyn Services>>,
    cache: Arc<Mutex<Cache>>,
}

/// UTF-8, or UTF-16 with a byte order mark.
pub(crate) fn read_source(path: &Path) -> Result<String, flowg_io::Error> {
    let file = flowg_io::Source::map(path)?;
    if file.bytes().len() as u64 > MAX_SOURCE_BYTES {
        return Err(flowg_io::Error::new(path, format!("it is longer than {MAX_SOURCE_BYTES} bytes")));
    }
    Ok(file.text()?.into_owned())
}

impl Source {
    /// A program that errors call `name`, and whose imports lie in the current folder. It is JMax if that name
    /// ends in `.jm` or `.jmax`, Joule if in `.joule`, and otherwise Lux.
    pub fn new(name: impl Into<String>, text: &str) -> Self {
        let (folder, path, settings, services, cache) = Default::default();
        let name: String = name.into();
        let language = Language::of(name.as_ref()).unwrap_or(Language::Lux);
        Self { name, text: text.into(), language, folder, path, settings, regulates: true, services, cache }
    }

    /// Whether a path has the ending of a program in one of the three languages.
    pub fn is_program(path: impl AsRef<Path>) -> bool {
        Language::of(path.as_ref()).is_some()
    }

    /// Reads a file, whose imports lie beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut source = Self::new(path.display().to_string(), &read_source(path)?);
        source.folder = path.parent().map(Path::to_owned).unwrap_or_default();
        source.path = path.canonicalize().ok();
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

    pub(crate) fn import(&self, path: &Path, sizes: &Bindings) -> Result<Module, Cause> {
        self.services.as_ref().map_or_else(|| Module::open(path).map_err(Cause::from), |own| own.import(path, sizes))
    }

    pub(crate) fn import_unfolded(&self, path: &Path, sizes: &Bindings) -> Result<Option<Module>, Cause> {
        self.services.as_ref().map_or(Ok(None), |services| services.import_unfolded(path, sizes))
    }

    pub(crate) fn check_kernel(&self, custom: &CustomOp) -> Result<(), Cause> {
        self.services.as_ref().map_or(Ok(()), |services| services.check_kernel(custom))
    }

    /// Makes the next reads fetch pipes and URLs again too.
    pub(crate) fn forget(&self) {
        self.cache().files.clear();
    }

    /// Each file that has been read, as it was then.
    pub(crate) fn stamps(&self) -> Vec<(String, Option<Stamp>)> {
        self.cache().files.iter().map(|(path, fetched)| (path.clone(), fetched.stamp)).collect()
    }

    fn with_fetched<T>(
        &self,
        path: &str,
        work: impl FnOnce(&mut Fetched) -> Result<T, flowg_io::Error>,
    ) -> Result<T, flowg_io::Error> {
        let (mut cache, stamp) = (self.cache(), Stamp::of(path));
        if cache.files.get(path).is_none_or(|known| known.stamp != stamp) {
            cache.files.insert(path.into(), Fetched { file: flowg_io::fetch(path)?, stamp, tables: HashMap::new() });
        }
        work(cache.files.get_mut(path).expect("fetched above"))
    }

    pub(crate) fn fetch(&self, path: &str, encoding: Option<&str>) -> Result<flowg_io::Source, flowg_io::Error> {
        self.with_fetched(path, |known| {
            encoding.into_iter().try_fold(known.file.clone(), flowg_io::Source::with_encoding)
        })
    }

    pub(crate) fn table(
        &self,
        path: &str,
        encoding: Option<&str>,
        options: &table::Options,
    ) -> Result<Arc<Table>, flowg_io::Error> {
        let (file, key) = (self.fetch(path, encoding)?, (encoding.map(Into::into), options.clone()));
        self.with_fetched(path, |known| {
            if !known.tables.contains_key(&key) {
                let table = table::read(&file, options)?;
                table.notes().iter().for_each(|note| file.tell(note));
                known.tables.insert(key.clone(), table.into());
            }
            Ok(known.tables[&key].clone())
        })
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
