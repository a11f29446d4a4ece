//! Tables as people and spreadsheets save them, and as flowg writes them.

use flowg_io::table::{self, Column, Kind, Options, Table};
use flowg_io::{ErrorKind, Source};
use flowg_ir::{DType, Tensor};

use crate::{damage, written};

const CLEAN: &str = "name,count,price,sold,fresh\nCrème,1200,1.5,2024-01-31,true\npear,,-0.25,2024-02-01,false\n";

fn read_with(bytes: impl Into<Vec<u8>>, options: &Options) -> Result<Table, String> {
    table::read(&Source::new("t.csv", bytes.into()), options).map_err(|error| error.to_string())
}

fn read(bytes: impl Into<Vec<u8>>) -> Result<Table, String> {
    read_with(bytes, &Options::new())
}

fn texts(name: &str, words: &[&str]) -> Column {
    let codes = Tensor::from_i32([words.len()], &Vec::from_iter(0..words.len() as i32)).unwrap();
    Column::new(name, Kind::Text(words.iter().map(ToString::to_string).collect()), codes, None).unwrap()
}

#[test]
fn columns_take_a_type_that_holds_them() {
    let table = read(CLEAN).unwrap();
    let [name, count, price, sold, fresh] = table.columns() else { panic!("{table}") };
    assert_eq!(
        (name.dictionary().unwrap(), name.values().to_i32()),
        (&["Crème".into(), "pear".into()][..], vec![0, 1])
    );
    assert_eq!((count.values().dtype(), count.values().to_i32()), (DType::I64, vec![1200, 0]));
    assert_eq!(count.valid().unwrap().to_i32(), [1, 0]);
    assert_eq!((price.values().to_f32(), price.valid()), (vec![1.5, -0.25], None));
    // 54 years, of which 13 are leap years, and 30 days.
    assert_eq!((sold.kind(), sold.values().to_i32()), (&Kind::Date, vec![54 * 365 + 13 + 30, 54 * 365 + 13 + 31]));
    assert_eq!((fresh.values().dtype(), fresh.values().to_i32()), (DType::Bool, vec![1, 0]));

    let table =
        read("id,at,serial,mixed\n9007199254740993,1970-01-01T02:00:01+01:00,123456789012345678901,1\n1,,2,x").unwrap();
    let [id, at, serial, mixed] = table.columns() else { panic!("{table}") };
    assert_eq!(id.values().to_i64(), [(1 << 53) + 1, 1]);
    assert_eq!((at.values().to_i64()[0], &*at.cell(0).unwrap()), (3_601_000_000, "1970-01-01T02:00:01+01:00"));
    assert_eq!(serial.cell(0).unwrap(), "123456789012345678901");
    assert_eq!(mixed.why_text().unwrap(), "line 3, column \"mixed\": \"x\" is unlike the column's other values");
}

#[test]
fn a_table_reads_alike_however_it_was_saved() {
    let crlf = CLEAN.replace('\n', "\r\n");
    let mut files: Vec<Vec<u8>> = [
        format!("\u{feff}{crlf}"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace('\n', ",,\n\n") + ",,,,,,\n",
        format!("Sales,,,,\nAs of May, unchecked\n\n{CLEAN}"),
        format!("{CLEAN}Total:,1200,1.25,,"),
        format!("sep=;\r\n{}", crlf.replace(',', ";")),
        "name;count;price;sold;fresh\nCrème;1.200;1,50 €;31.01.2024;TRUE\npear;-;-0,25 €;1.2.2024;FALSE".into(),
        "\"name\",count,price,sold,fresh\nCrème,\"1,200\",$1.50,1/31/2024,True\npear,N/A,($0.25),2/1/2024,False".into(),
        "name,count,price,sold,fresh\nCrème,1 200,150%,\"Jan 31, 2024\",true\npear,NULL,\u{2212}25%,1 February 2024,false".into(),
        r#"{"name": ["Crème", "pear"], "count": [1200, null], "price": [1.5, -0.25],
            "sold": ["2024-01-31", "2024-02-01"], "fresh": [true, false]}"#
            .into(),
    ]
    .map(String::into_bytes)
    .into();
    let records = [
        r#"{"name": "Cr\u00e8me", "count": 1200, "price": 15e-1, "sold": "2024-01-31", "fresh": true}"#,
        r#"{"price": "-0.25", "name": "pear", "fresh": false, "sold": "2024-02-01"}"#,
    ];
    let list = format!("[{}]", records.join(","));
    files.extend([records.join("\r\n"), format!("{{\"total\": 2, \"rows\": {list}}}"), list].map(String::into_bytes));
    files.push(format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_le_bytes).collect());
    files.push(format!("\u{feff}{crlf}").encode_utf16().flat_map(u16::to_be_bytes).collect());
    for file in files {
        assert_eq!(read(file.clone()), read(CLEAN), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn text_in_another_encoding_is_refused_until_that_is_named() {
    let latin = Source::new("t.csv", CLEAN.chars().map(|letter| letter as u8).collect::<Vec<_>>());
    let error = table::read(&latin, &Options::new()).unwrap_err();
    assert!(error.kind() == ErrorKind::Encoding && error.to_string().contains("line 2 is not valid UTF-8"));
    assert_eq!(table::read(&latin.with_encoding("latin1").unwrap(), &Options::new()).unwrap(), read(CLEAN).unwrap());
    assert_eq!(Source::map("no such file".as_ref()).unwrap_err().kind(), ErrorKind::Access);
    let ragged = Source::new("t.csv", b"a,b\n1,2\n3\n4,5\n".to_vec());
    assert_eq!(table::read(&ragged, &Options::new()).unwrap_err().kind(), ErrorKind::Malformed);
}

#[test]
fn what_is_ambiguous_is_refused_until_an_option_settles_it() {
    let first = |text, options| read_with(text, &options).unwrap().columns()[0].cell(0).unwrap();
    let (dates, groups, commas) = ("day,n\n01/02/2024,1\n", "size;n\n1.234;1\n", "size\n1,5\n2,25\n");
    assert!(read(dates).unwrap_err().starts_with("t.csv: line 2, column \"day\": \"01/02/2024\" may have the day"));
    assert_eq!([true, false].map(|day| first(dates, Options::new().day_first(day))), ["2024-02-01", "2024-01-02"]);
    assert!(read(groups).unwrap_err().contains("\"1.234\" may have a fraction or groups of thousands"));
    assert_eq!([true, false].map(|comma| first(groups, Options::new().decimal_comma(comma))), ["1234", "1.234"]);
    assert!(read(commas).unwrap_err().contains("one column with decimal commas, or two columns"));
    assert_eq!(first(commas, Options::new().decimal_comma(true)), "1.5");
}

#[test]
fn a_bad_table_is_refused_at_its_place() {
    for (text, cause) in [
        ("", "it is empty"),
        ("a,b\n1,2\n\n3\n4,5\n", "line 4 has 1 cells, but the table has 2 columns"),
        ("a,b\n1,2\n3,\"x\n4,5\n", "line 3 opens a quotation that never ends"),
        ("a,a\n1,2\n", "column \"a\": another column has the same name"),
        ("[{\"a\": 1}, 2]", "record 2 is no object"),
        ("[{\"a\": 1, \"a\": 2}]", "record 1 has the key \"a\" twice"),
        ("{\"a\": [1, 2], \"b\": [1]}", "column \"b\" does not have the rows"),
        ("[{\"a\": 1},", "not valid JSON"),
        ("PK\x03\x04", "no CSV, JSON or Parquet"),
    ] {
        assert!(read(text).unwrap_err().contains(cause), "{text:?}: {:?}", read(text));
    }
    let singles = read_with("a,b\n1,1e50\n", &Options::new().doubles(false));
    assert!(singles.unwrap_err().contains("line 2, column \"b\": \"1e50\" is too large for f32"));
    assert_eq!(read("kind,n\nsome,1\nmore,2\ntotal,7").unwrap().rows(), 3);
    let commented = table::read(&Source::new("t.json", b"// May\n[{\"a\": 1}]".to_vec()), &Options::new());
    assert!(commented.unwrap_err().to_string().contains("not valid JSON: expected value at line 1"));
    assert!(read("[".repeat(100_000)).is_err());
}

#[test]
fn every_format_gives_back_what_was_written() {
    let text = "a,b,c,d,e,f\n\"x,\"\"y\"\"\nz\",-9000000000,1e-40,2024-02-29,2001-02-03 04:05:06.5,true\n,,,,,false\né,1,-inf,1901-01-01,,";
    let table = read(text).unwrap();
    let formats = ["csv", "tsv", "json", "jsonl"].into_iter().chain(cfg!(feature = "media").then_some("parquet"));
    for format in formats {
        let file = written(&format!("t.{format}"), |path| table::write(path, &table));
        assert_eq!(table::read(&file, &Options::new()).unwrap(), table, "{format}");
        damage(&file, |file| table::read(file, &Options::new()).is_ok());
    }
}

#[test]
fn no_written_cell_is_a_formula() {
    let words =
        ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", "＝1", "'=1", "a;=1", "a,=1", "a\t=1", "a\n=1", "a;\"=1"];
    let numbers = Tensor::from_f32([words.len()], &vec![f32::NEG_INFINITY; words.len()]).unwrap();
    let columns = vec![Column::new("n", Kind::Plain, numbers, None).unwrap(), texts("=name", &words)];
    let table = Table::new(columns).unwrap();
    for name in ["t.csv", "t.tsv"] {
        let file = written(name, |path| table::write(path, &table));
        // A spreadsheet takes its separator from the locale, and then also misses the quotes.
        for cell in str::from_utf8(file.bytes()).unwrap().split([',', ';', '\t', '\n', '\r']) {
            let cell = cell.trim_start_matches(['"', ' ']);
            assert!(!cell.starts_with(['=', '+', '-', '@', '＝']) || cell == "-1e999", "{name}: {cell:?}");
        }
        let back = table::read(&file, &Options::new()).unwrap();
        let cells: Vec<_> = (0..words.len()).map(|row| back.column("=name").unwrap().cell(row).unwrap()).collect();
        assert_eq!(cells, words);
        assert_eq!(back.columns()[0].values().to_f64(), table.columns()[0].values().to_f64());
    }
}
