//! Converts a table between CSV, JSON and Parquet: `convert IN [OUT]`. Without `OUT` it prints the table.

use flowg_io::{fetch, table};

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let read =
        fetch(arguments.first().map_or("-", |path| path)).and_then(|file| table::read(&file, &table::Options::new()));
    read.iter().flat_map(table::Table::notes).for_each(|note| eprintln!("{note}"));
    let outcome = read.and_then(|table| match arguments.get(1) {
        Some(path) => table::write(path.as_ref(), &table),
        None => {
            println!("{table}");
            Ok(())
        }
    });
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
