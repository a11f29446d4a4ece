//! Tensor files in text and in bundles.

use std::io::Write;

use flowg_io::{Contents, Narrow};
use flowg_ir::{DType, Tensor, Type};

fn read(bytes: impl AsRef<[u8]>, dtype: DType, rank: usize) -> Result<Contents, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let contents = flowg_io::read(file.path(), &|_| Some(Type::new(dtype, vec![1; rank])));
    contents.map(Option::unwrap).map_err(|error| error.to_string())
}

#[test]
fn tables_read_alike_however_they_were_saved() {
    let expected = Contents::One(Tensor::from_f32([2, 2], &[1.5, -2.0, 3.0, 0.25]).unwrap());
    let texts = [
        "1.5,-2\n3,0.25",
        "\u{feff}a,b\r\n1.5,-2\r\n\r\n3,0.25\r\n,\r\n",
        "Readings, May\n\nleft;right\n1,5;-2\n3;0,25\n",
        "\"1.5\"\t\"-2\"\t\n3\t2.5e-1\t\n",
        "1.5  -2\n3  0.25\n",
        "\u{feff}[[1.5, -2], [3, 0.25]]",
    ];
    for text in texts {
        assert_eq!(read(text, DType::F32, 2).unwrap(), expected, "{text:?}");
    }
    let utf16: Vec<_> = texts[1].encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(utf16, DType::F32, 2).unwrap(), expected);
}

#[test]
fn bad_text_is_refused_at_its_place() {
    for (text, dtype, cause) in [
        ("1,2\n3\n", DType::F32, "line 2 has 1 values"),
        ("1,2\n3,x\n", DType::F32, "line 2, column 2: \"x\" is not a number"),
        ("1,234;2\n", DType::F32, "may have a decimal comma or group thousands"),
        ("x\nn/a\n2\n", DType::F32, "line 2, column 1: \"n/a\" is not a number"),
        ("1,200.5;2\n", DType::F32, "\"1,200.5\" is not a number"),
        ("1,256\n", DType::U8, "256 is no u8"),
        ("[[1, 2], [3]]", DType::F32, "at $[1]: expected a list of 2"),
        ("[1, 2.5]", DType::I64, "at $[1]: 2.5 is no i64"),
    ] {
        let error = read(text, dtype, 2).unwrap_err();
        assert!(error.contains(cause), "{text:?}: {error}");
    }
}

#[test]
fn text_keeps_every_value() {
    let folder = tempfile::tempdir().unwrap();
    let (json, csv) = (folder.path().join("x.json"), folder.path().join("x.csv"));
    let longs = Tensor::from_bytes(DType::I64, [1, 2], [i64::MIN, i64::MAX].map(i64::to_le_bytes).concat()).unwrap();
    for tensor in [longs, Tensor::from_f32([2, 2], &[0.1, f32::NEG_INFINITY, f32::NAN, 1e-40]).unwrap()] {
        flowg_io::json::write(&json, &tensor.clone().into()).unwrap();
        flowg_io::csv::write(&csv, &tensor).unwrap();
        for path in [&json, &csv] {
            assert_eq!(read(std::fs::read(path).unwrap(), tensor.dtype(), 2).unwrap(), Contents::One(tensor.clone()));
        }
    }
}

#[test]
fn bundles_name_their_tensors() {
    let tensor = Tensor::from_i32([2], &[7, -1]).unwrap();
    let header = br#"{"ids":{"dtype":"I32","shape":[2],"data_offsets":[0,8]}}"#;
    let safetensors = [&(header.len() as u64).to_le_bytes()[..], header, tensor.bytes()].concat();
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    archive.start_file("ids.npy", zip::write::SimpleFileOptions::default()).unwrap();
    flowg_io::npy::write_header(&mut archive, DType::I32, &[2]).unwrap();
    archive.write_all(tensor.bytes()).unwrap();
    for file in [safetensors, archive.finish().unwrap().into_inner(), br#"{"ids": [7, -1]}"#.into()] {
        assert_eq!(read(&file, DType::I32, 1).unwrap(), Contents::Named(vec![("ids".into(), tensor.clone())]));
        assert!(read(&file[..file.len() - 3], DType::I32, 1).is_err());
    }
}

#[test]
fn narrow_types_reach_their_published_limits() {
    use Narrow::*;
    let limits = [(F8E4M3, 0x7e, 448.0), (F8E4M3Uz, 0x7f, 240.0), (F8E5M2, 0x7b, 57344.0), (F8E5M2Uz, 0xff, -57344.0)];
    for (narrow, code, value) in
        limits.into_iter().chain([(F4E2M1, 0xf, -6.0), (F8E4M3, 1, 1.0 / 512.0), (I4, 8, -8.0)])
    {
        assert_eq!(narrow.value(code), value, "{narrow}");
    }
}

#[test]
fn an_image_takes_the_layout_and_size_of_its_input() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("picture.bin");
    let pixels = image::RgbImage::from_raw(2, 1, vec![255, 0, 51, 255, 102, 0]).unwrap();
    pixels.save_with_format(&path, image::ImageFormat::Png).unwrap();
    let read = |dtype, shape: &[&str], mean: &[f32]| {
        let ty = flowg_ir::Type::new(dtype, shape.iter().map(|dim| dim.parse::<flowg_ir::Dim>().unwrap()));
        flowg_io::image::read(&path, Some(ty), mean, &[1.0]).map(Option::unwrap).map_err(|error| error.to_string())
    };
    let planar = Tensor::from_f32([1, 3, 1, 2], &[0.0, 0.0, 0.0, 0.4, 0.2, 0.0]).unwrap();
    assert_eq!(read(DType::F32, &["N", "3", "H", "W"], &[1.0, 0.0, 0.0]), Ok(planar));
    assert_eq!(read(DType::U8, &["H", "W", "3"], &[0.0]).unwrap().to_i32(), [255, 0, 51, 255, 102, 0]);
    assert_eq!(read(DType::U8, &["3", "1", "1"], &[0.0]).unwrap().to_i32()[..2], [255, 51]);
    assert!(read(DType::F32, &["8", "3", "H", "W"], &[0.0]).unwrap_err().contains("one image cannot fill"));
    assert!(read(DType::F32, &["3", "H", "W"], &[0.0, 0.0]).unwrap_err().contains("3 channels"));
    std::fs::write(&path, &std::fs::read(&path).unwrap()[..50]).unwrap();
    assert!(read(DType::F32, &["H", "W"], &[0.0]).unwrap_err().contains("picture.bin"));
}
