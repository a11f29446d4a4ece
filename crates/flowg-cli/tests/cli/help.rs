//! `--help` and completions.

#[cfg(unix)]
use std::process::Command;

use crate::Desk;

#[test]
fn every_command_shows_examples_whose_flags_it_has() {
    let desk = Desk::new();
    let overview = desk.run("--help").out;
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> = listed.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"run") && overview.contains("Examples:\n  flowg run "), "{overview}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        let help = desk.run(&format!("{command} --help")).out;
        let (flags, examples) = help.split_once("Examples:").unwrap();
        assert!(examples.starts_with(&format!("\n  flowg {command} ")), "{help}");
        for flag in examples.split_whitespace().filter(|word| word.starts_with('-')) {
            assert!(flags.split([' ', ',', '\n']).any(|known| known == flag), "{command} has no {flag}");
        }
    }
}

#[test]
#[cfg(unix)]
fn bash_completes_commands_and_flags() {
    let script = Desk::new().run("completions bash").out;
    for (words, completed) in [("flowg cal", "calibrate\n"), ("flowg run --rec", "--receipt\n")] {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _flowg flowg ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}";
        let program = format!("{script}\nCOMP_WORDS=({words}); {ask}; echo ${{COMPREPLY[@]}}");
        assert_eq!(Command::new("bash").args(["-c", &program]).output().unwrap().stdout, completed.as_bytes());
    }
}
