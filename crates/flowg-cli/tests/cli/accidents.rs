//! What goes wrong around a command: a kill, a full disk, a closed pipe, a damaged cache, a failing device.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Desk;
use crate::commands::GRAPH;

/// The files at or under a path.
fn contents(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => [(path.into(), std::fs::read(path).unwrap())].into(),
    }
}

/// Past `ulimit -f` a write kills the program or, if that signal is ignored, fails as on a full disk.
#[test]
fn a_compile_that_is_killed_or_cannot_write_leaves_the_old_output() {
    let desk = Desk::new();
    desk.write("old.fgt", GRAPH);
    let constant = format!("constant @0 \"w\" : f32[4096] = bytes \"{}\"", "0000803f".repeat(4096));
    let body = "%x = input \"x\" : f32[4096]\n%w = constant() @0\n%y = add(%x, %w)\noutput \"y\" %y";
    desk.write("new.fgt", format!("flowg 1\n{constant}\nfunction \"main\" {{\n{body}\n}}"));
    for format in ["fg", "spirv", "wgsl", "wasm", "onnx", "stablehlo", "linalg", "triton", "text"] {
        std::fs::create_dir(desk.path(format)).unwrap();
        let compile = format!("compile new.fgt --emit {format} -o {format}/out");
        desk.run(&format!("compile old.fgt --dim N=2 --emit {format} -o {format}/out"));
        let old = contents(&desk.path(format));

        let full = desk.shell(&format!("trap '' XFSZ; ulimit -f 8; exec $FLOWG {compile}"));
        assert!(full.status == Some(1) && full.err.contains(&format!("{format}/out")), "{format}: {}", full.err);
        assert!(contents(&desk.path(format)) == old, "{format}");

        assert_eq!(desk.shell(&format!("ulimit -c 0 -f 8; exec $FLOWG {compile}")).status, None, "{format}");
        let mut left = contents(&desk.path(format));
        left.retain(|path, _| !path.to_string_lossy().contains("/.flowg-"));
        assert!(left == old, "{format}");
        desk.run(&compile);
    }
    desk.refuses("compile new.fgt --emit text -o /dev/full", 1, "No space left");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let desk = Desk::new();
    desk.write("graph.fgt", GRAPH);
    desk.write("print.lux", "print(arange(5))");
    desk.write("write.lux", "write(\"-\", {a: arange(5)})");
    desk.write("frame.lux", "write_frame(\"-\", zeros([2, 2, 3]))");
    desk.write("fail.lux", "assert(arange(2) > 5, \"never\")");
    // The reader has gone before the command starts.
    let closed = "exec 3> >(:); wait $!; $FLOWG";
    let commands = [
        "--help",
        "devices",
        "devices --json",
        "inspect model.gguf",
        "tokenize model.gguf <<< abc",
        "compile model.gguf --emit text",
        "compile model.gguf --emit dot",
        "compile graph.fgt --emit onnx -o /dev/stdout",
        "run model.gguf --device cpu -p a",
        "run model.gguf --device cpu --tokens 1,2 --logits /dev/stdout",
        "run graph.fgt --device cpu --random-inputs --dim N=2",
        "run print.lux --device cpu",
        "run write.lux --device cpu",
        "run frame.lux --device cpu",
        "bench graph.fgt --device cpu --dim N=2",
        "repl --device cpu < <(yes 'print(1)')",
    ];
    for command in commands {
        let outcome = desk.shell(&format!("{closed} {command} >&3"));
        assert_eq!((outcome.status, &*outcome.err), (Some(0), ""), "{command}");
    }
    for (command, status) in [("run fail.lux --device cpu", 1), ("repl --device cpu <<< '1 +* 2'", 1), ("what", 2)] {
        assert_eq!(desk.shell(&format!("{closed} {command} 2>&3")).status, Some(status), "{command}");
    }
}

#[test]
fn damaged_pipelines_are_compiled_again() {
    let desk = Desk::new();
    desk.write("graph.fgt", GRAPH);
    // The kernels of the first check would be in the cache too, and are never needed again.
    let run = || {
        desk.shell(
            "FLOWG_TARGET=check=0 XDG_CACHE_HOME=$PWD $FLOWG run graph.fgt --device vulkan --random-inputs --dim N=9",
        )
    };
    let (before, folder) = (run().out, desk.path("flowg/pipelines"));
    let whole = contents(&folder);
    assert!(!whole.is_empty() && !before.is_empty());
    whole.iter().for_each(|(path, bytes)| std::fs::write(path, vec![0xff; bytes.len()]).unwrap());
    assert_eq!(run().out, before);
    assert!(contents(&folder) == whole);
}

#[test]
fn a_lost_device_or_a_failed_allocation_is_an_error_wherever_it_strikes() {
    let desk = Desk::new();
    desk.write("graph.fgt", GRAPH);
    desk.write("failing.c", include_str!("failing_vulkan.c"));
    let built = desk.shell(
        "mkdir front && cc -shared -fPIC failing.c -o front/libvulkan.so.1 -ldl &&
         { ls ${LD_LIBRARY_PATH//:/\\/libvulkan.so.1 }/libvulkan.so.1; /sbin/ldconfig -p | grep -o '/.*libvulkan.so.1$'; }",
    );
    let real = built.out.lines().next().unwrap_or_else(|| panic!("{}", built.err));
    let front = format!("REAL_VULKAN={real} LD_LIBRARY_PATH=front:$LD_LIBRARY_PATH FLOWG_VALIDATE=0");
    let jobs = [
        ("LOSE_AT", "model.gguf --raw -p a -n 3", 3, "DEVICE_LOST"),
        ("LOSE_AT", "graph.fgt --random-inputs --dim N=9", 1, "DEVICE_LOST"),
        ("EXHAUST_AT", "graph.fgt --random-inputs --dim N=9", 1, "OUT_OF_DEVICE_MEMORY"),
    ];
    for (variable, job, step, code) in jobs {
        let run = |call| desk.shell(&format!("{front} {variable}={call} timeout 100 $FLOWG run {job} --device vulkan"));
        let struck = Vec::from_iter((0..).step_by(step).map(run).take_while(|outcome| outcome.err.contains(" fails]")));
        assert!(struck.len() > 1, "{job}: {}", run(0).err);
        for outcome in struck {
            assert!(outcome.status == Some(1) && outcome.err.contains(code), "{job}: {}", outcome.err);
        }
    }
}
