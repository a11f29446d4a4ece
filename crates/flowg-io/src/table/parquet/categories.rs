//! Ordered categories. Their order, and those that no cell has, stand only in each row group's dictionary page.

use std::ops::Range;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::FileReader;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::refusal;
use crate::table::{Column, Kind};

const UNCLEAR: &str = "its categories are ordered, but the file does not tell one order; save it with pyarrow";

fn texts(mut page: &[u8], count: u32) -> Option<Vec<String>> {
    let next = |_| {
        let (len, rest) = page.split_first_chunk()?;
        let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        page = rest;
        String::from_utf8(text.into()).ok()
    };
    (0..count).map(next).collect()
}

/// A column's categories in their order. Its `codes`, which are places in `words`, become places in those.
pub(super) fn read(file: &dyn FileReader, index: usize, words: &[String], codes: &mut [u8]) -> Result<Kind> {
    let mut all = Vec::new();
    for group in 0..file.num_row_groups() {
        let page = file.get_row_group(group)?.get_column_page_reader(index)?.get_next_page()?;
        let Some(Page::DictionaryPage { buf, num_values, .. }) = page else { continue };
        let own = texts(&buf, num_values).ok_or_else(|| refusal("a category is no text"))?;
        if own.starts_with(&all) {
            all = own;
        } else if !all.starts_with(&own) {
            return Err(refusal(UNCLEAR));
        }
    }
    let places: foldhash::HashMap<_, _> = all.iter().zip(0i32..).collect();
    let ranks: Option<Vec<_>> = words.iter().map(|word| places.get(word).copied()).collect();
    let ranks = ranks.filter(|_| places.len() == all.len()).ok_or_else(|| refusal(UNCLEAR))?;
    for code in codes.as_chunks_mut().0 {
        if let Ok(old) = usize::try_from(i32::from_le_bytes(*code)) {
            *code = ranks[old].to_le_bytes();
        }
    }
    Ok(Kind::Text(all.into()))
}

/// The categories of a column that is to be written as ordered.
pub(super) fn of(column: &Column) -> Option<&[String]> {
    column.dictionary().filter(|_| column.style.is_ordered)
}

/// Parquet's hybrid encoding, in runs of equal values alone, each in `width` bytes.
fn runs(values: &[u32], width: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    // The header of so short a run takes one byte.
    for run in values.chunk_by(|a, b| a == b).flat_map(|run| run.chunks(63)) {
        bytes.push((run.len() as u8) << 1);
        bytes.extend(&run[0].to_le_bytes()[..width]);
    }
    bytes
}

fn data_page(column: &Column, rows: Range<usize>, count: usize, has_levels: bool) -> Page {
    let (mut bytes, width) = (Vec::new(), count.max(1).ilog2() as usize / 8 + 1);
    if has_levels {
        let levels = runs(&rows.clone().map(|row| column.holds(row).into()).collect::<Vec<_>>(), 1);
        bytes.extend((levels.len() as u32).to_le_bytes().into_iter().chain(levels));
    }
    let codes: Vec<_> = rows.clone().filter(|&row| column.holds(row)).map(|row| column.integer(row) as u32).collect();
    bytes.push(8 * width as u8);
    bytes.extend(runs(&codes, width));
    Page::DataPage {
        buf: bytes.into(),
        num_values: rows.len() as u32,
        encoding: Encoding::RLE_DICTIONARY,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    }
}

/// Some rows as a chunk whose dictionary is all `words`. The usual writer lists those that occur, as they occur.
pub(super) fn chunk(
    column: &Column,
    words: &[String],
    rows: Range<usize>,
    about: ColumnDescPtr,
) -> Result<(Bytes, ColumnCloseResult)> {
    let listed = words.iter().flat_map(|word| (word.len() as u32).to_le_bytes().into_iter().chain(word.bytes()));
    let dictionary = Page::DictionaryPage {
        buf: listed.collect(),
        num_values: words.len() as u32,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    };
    let (mut sink, mut start) = (TrackedWrite::new(Vec::new()), 0);
    for page in [dictionary, data_page(column, rows.clone(), words.len(), about.max_def_level() > 0)] {
        let size = page.buffer().len();
        start = SerializedPageWriter::new(&mut sink).write_page(CompressedPage::new(page, size))?.offset;
    }
    let bytes = Bytes::from(sink.into_inner()?);
    let metadata = ColumnChunkMetaData::builder(about)
        .set_compression(Compression::UNCOMPRESSED)
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
        .set_num_values(rows.len() as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(bytes.len() as i64)
        .set_dictionary_page_offset(Some(0))
        .set_data_page_offset(start as i64)
        .build()?;
    let (bytes_written, rows_written) = (bytes.len() as u64, rows.len() as u64);
    let closed = ColumnCloseResult {
        bytes_written,
        rows_written,
        metadata,
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    };
    Ok((bytes, closed))
}
