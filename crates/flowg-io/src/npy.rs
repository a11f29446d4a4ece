//! NumPy's `.npy` files.

use std::io::{self, Write};
use std::path::Path;

use flowg_ir::{Bytes, DType, Tensor};

use crate::{Contents, Error, Source, write_file};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The limit that NumPy's own reader sets.
const HEADER_BYTES: usize = 10_000;

/// The names of the two tensors that a complex array is read as.
pub const COMPLEX_PARTS: [&str; 2] = [".real", ".imag"];

/// NumPy's name of a type, without its byte order. It has none for bf16.
fn type_code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::BF16 => return None,
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

/// Writes what precedes the row-major, little-endian elements of a tensor.
#[doc(hidden)]
pub fn write_header(out: &mut dyn Write, dtype: DType, shape: &[usize]) -> io::Result<()> {
    let code = type_code(dtype).ok_or_else(|| io::Error::other(format!("NumPy has no type {dtype}")))?;
    write_header_of(out, &code, shape)
}

fn write_header_of(out: &mut dyn Write, code: &str, shape: &[usize]) -> io::Result<()> {
    let shape: String = shape.iter().map(|length| format!("{length},")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let length = (text.len() + 11).next_multiple_of(64) - 10;
    out.write_all(MAGIC)?;
    out.write_all(&[1, 0])?;
    out.write_all(&u16::try_from(length).map_err(io::Error::other)?.to_le_bytes())?;
    writeln!(out, "{text:0$}", length - 1)
}

pub(crate) fn encode(out: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    if tensor.dtype() == DType::BF16 {
        return encode(out, &Tensor::from_f32(tensor.shape(), &tensor.to_f32()).map_err(io::Error::other)?);
    }
    write_header(out, tensor.dtype(), tensor.shape()).and_then(|()| out.write_all(tensor.bytes()))
}

/// Writes a tensor; bf16 is widened to f32.
pub fn write(path: &Path, tensor: &Tensor) -> Result<(), Error> {
    write_file(path, |out| encode(out, tensor))
}

/// Writes a complex array, whose parts have one shape and are both f32 or both f64.
pub fn write_complex(path: &Path, real: &Tensor, imaginary: &Tensor) -> Result<(), Error> {
    let (dtype, size) = (real.dtype(), real.dtype().bytes());
    if !matches!(dtype, DType::F32 | DType::F64) || (dtype, real.shape()) != (imaginary.dtype(), imaginary.shape()) {
        return Err(Error::new(path, "the parts of a complex array must be alike, in f32 or f64"));
    }
    write_file(path, |out| {
        write_header_of(out, &format!("c{}", 2 * size), real.shape())?;
        let mut pairs = real.bytes().chunks(size).zip(imaginary.bytes().chunks(size));
        pairs.try_for_each(|(real, imaginary)| out.write_all(real).and_then(|()| out.write_all(imaginary)))
    })
}

/// Reads a tensor of numbers or booleans, in either byte order and either axis order.
pub fn read(path: &Path) -> Result<Tensor, Error> {
    let file = Source::map(path)?;
    parse(file.bytes()).map_err(|cause| file.error(cause))
}

/// Where the elements start, after refusing a header that would be costly to parse.
fn data_start(file: &[u8]) -> Result<usize, String> {
    let (text, length) = match *file.strip_prefix(MAGIC).ok_or("not a NumPy .npy file")? {
        [1, _, a, b, ..] => (10, u16::from_le_bytes([a, b]) as usize),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err("the header is cut short, or of an unknown version".into()),
    };
    if length > HEADER_BYTES {
        return Err(format!("the header has {length} bytes, past the limit of {HEADER_BYTES}"));
    }
    let header = file.get(text..text + length).ok_or("the header is cut short")?;
    if header.iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err("arrays of records cannot be read".into());
    }
    // The parser multiplies the lengths of the axes without checking for overflow.
    let mut numbers =
        header.split(|byte| !byte.is_ascii_alphanumeric()).filter(|word| word.first().is_some_and(u8::is_ascii_digit));
    numbers
        .try_fold(1u64, |product, word| {
            product.checked_mul(str::from_utf8(word).ok()?.trim_end_matches('L').parse::<u64>().ok()?.max(1))
        })
        .ok_or("the header is damaged: its shape is malformed or overflows")?;
    Ok(text + length)
}

pub(crate) fn parse(file: &Bytes) -> Result<Tensor, String> {
    match contents(file)? {
        Contents::One(tensor) => Ok(tensor),
        Contents::Named(_) => Err("a complex array must be in an .npy file of its own, for a Lux program".into()),
    }
}

/// One tensor, or the [parts](COMPLEX_PARTS) of a complex one.
pub(crate) fn contents(file: &Bytes) -> Result<Contents, String> {
    let start = data_start(file)?;
    let header =
        npyz::NpyHeader::from_reader(&file[..start]).map_err(|cause| format!("the header is damaged: {cause}"))?;
    let (description, data) = (header.dtype().descr(), file.slice(start..file.len()));
    let code = description.trim_matches(['\'', '<', '>', '|']);
    if let Some((_, dtype)) = [("c8", DType::F32), ("c16", DType::F64)].into_iter().find(|(own, _)| *own == code) {
        let part = |(name, at): (&str, usize)| {
            let bytes: Vec<_> = data.chunks(dtype.bytes()).skip(at).step_by(2).flatten().copied().collect();
            Ok((name.to_owned(), elements(&header, dtype, bytes.into())?))
        };
        return COMPLEX_PARTS.into_iter().zip(0..).map(part).collect::<Result<_, String>>().map(Contents::Named);
    }
    let dtype = DType::ALL.iter().copied().find(|&dtype| type_code(dtype).as_deref() == Some(code));
    let dtype = dtype.ok_or_else(|| format!("elements of type {description} cannot be read"))?;
    elements(&header, dtype, data).map(Contents::One)
}

/// The elements that lie as a header says, in rows and little-endian.
fn elements(header: &npyz::NpyHeader, dtype: DType, data: Bytes) -> Result<Tensor, String> {
    let shape: Vec<_> = header.shape().iter().map(|&length| usize::try_from(length).unwrap_or(usize::MAX)).collect();
    let stored = Tensor::from_bytes(dtype, &shape[..], data).map_err(|error| error.to_string())?;
    let (big_endian, column_major) = (header.dtype().descr().contains('>'), header.order() == npyz::Order::Fortran);
    if !big_endian && !column_major {
        return Ok(stored);
    }
    let mut bytes = stored.bytes().to_vec();
    for (index, element) in bytes.chunks_exact_mut(dtype.bytes()).enumerate() {
        if column_major {
            let (_, source) = shape
                .iter()
                .rev()
                .fold((index, 0), |(rest, source), length| (rest / length, source * length + rest % length));
            element.copy_from_slice(&stored.bytes()[source * dtype.bytes()..][..dtype.bytes()]);
        }
        if big_endian {
            element.reverse();
        }
    }
    Tensor::from_bytes(dtype, shape, bytes).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(header: &str, data: &[u8]) -> Bytes {
        [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat().into()
    }

    #[test]
    fn every_type_and_rank_round_trips() {
        for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::BF16) {
            for shape in [&[][..], &[3], &[2, 0], &[2, 1, 3]] {
                let tensor =
                    Tensor::from_bytes(dtype, shape, vec![1; shape.iter().product::<usize>() * dtype.bytes()]).unwrap();
                let mut bytes = Vec::new();
                write_header(&mut bytes, dtype, shape).unwrap();
                assert_eq!(bytes.len() % 64, 0);
                bytes.extend_from_slice(tensor.bytes());
                assert_eq!(parse(&bytes.into()).unwrap(), tensor);
            }
        }
    }

    #[test]
    fn big_endian_columns_become_little_endian_rows() {
        let stored =
            file("{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0, 6]);
        assert_eq!(parse(&stored).unwrap().to_i32(), [1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn damage_is_refused() {
        let header =
            |descr: &str, shape: &str| format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n");
        let whole = file(&header("'<f4'", "(1,)"), &[0; 4]);
        assert!(parse(&whole).is_ok());
        assert!((0..whole.len()).all(|length| parse(&whole.slice(0..length)).is_err()));
        for (descr, shape) in [
            ("'<U1'", "(1,)"),
            ("[('a', '<f4')]", "(1,)"),
            ("'<f4'", "(-1,)"),
            ("'<f4'", "(4294967296, 4294967296, 4294967296)"),
        ] {
            assert!(parse(&file(&header(descr, shape), &[0; 4])).is_err(), "{descr} {shape}");
        }
    }
}
