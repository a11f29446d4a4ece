//! Vision towers in GGUF files, changed entry by entry.

use crate::{File, Format, files, gguf, graphs};

pub(crate) const FORMAT: Format =
    Format { name: "mmproj", quick: 100, seeds, mutate: gguf::mutate, check: graphs::check };

fn seeds() -> Vec<File> {
    files("gguf", &["fixtures/mmproj"])
}
