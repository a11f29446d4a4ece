//! ARCHITECTURE.md shows what the program really prints.

use crate::Desk;

#[test]
fn its_commands_print_what_it_shows() {
    let desk = Desk::new();
    std::fs::create_dir(desk.path("examples")).unwrap();
    desk.write("examples/distance.fgt", include_str!("../../../../examples/distance.fgt"));
    let blocks: Vec<_> = include_str!("../../../../ARCHITECTURE.md").split("```console\n$ flowg ").skip(1).collect();
    assert_eq!(blocks.len(), 5);
    for block in blocks {
        let (command, shown) = block.split("\n```").next().unwrap().split_once('\n').unwrap();
        let outcome = desk.run(command);
        assert_eq!(
            if command.contains("--print-after") { outcome.err } else { outcome.out }.trim(),
            shown,
            "{command}"
        );
    }
}
