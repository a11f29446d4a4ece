//! What a compiled program may do: by flags, signatures and tokens.

use crate::Desk;

const COPY: &str = "let t = read_table(\"in/t.csv\")\nwrite(\"out/sum.json\", sum(t.n))\nprint(t.kind[0])";

fn copying() -> Desk {
    let desk = Desk::new();
    ["in", "out"].iter().for_each(|name| std::fs::create_dir(desk.path(name)).unwrap());
    desk.write("in/t.csv", "kind,n\na,1\nb,2\n");
    desk.write("copy.lux", COPY);
    desk.run("compile copy.lux --emit fg");
    desk
}

#[test]
fn an_fg_file_shows_its_effects_and_has_only_those_that_are_allowed() {
    let desk = copying();
    let effects =
        serde_json::json!([{"kind": "read", "object": "in/t.csv"}, {"kind": "write", "object": "out/sum.json"}]);
    assert_eq!(desk.json("inspect copy.fg --json")["effects"], effects);
    assert!(desk.run("inspect copy.fg").out.contains("effect    write \"out/sum.json\""));

    let run = "run copy.fg --device cpu";
    desk.refuses(run, 1, "copy.fg: it may not write \"out/sum.json\"; allow that with --allow-write");
    desk.refuses(&format!("{run} --allow-write out"), 1, "it may not read \"in/t.csv\"");
    desk.refuses(&format!("{run} --allow-write in --allow-read in"), 1, "it may not write");
    assert!(!desk.path("out/sum.json").exists());

    let allowed = format!("{run} --allow-write out --allow-read in/t.csv");
    desk.write("in/t.csv", "n;kind\n10;b\n20;a\n");
    desk.run(&allowed);
    assert_eq!(desk.read("out/sum.json"), b"30\n");
    desk.write("in/t.csv", "kind,n\na,1\nc,2.5\n");
    desk.refuses(&allowed, 1, "\"n\" now has 2.5, where it had whole numbers");
}

#[cfg(unix)]
#[test]
fn a_write_cannot_leave_its_folder() {
    let desk = copying();
    std::os::unix::fs::symlink(desk.path("in"), desk.path("out/link")).unwrap();
    for path in ["out/../in/x.json", "out/link/x.json"] {
        desk.write("leave.lux", format!("write(\"{path}\", ones([1]))"));
        desk.run("compile leave.lux --emit fg");
        desk.refuses("run leave.fg --device cpu --allow-write out", 1, "it may not write");
    }
    assert!(!desk.path("in/x.json").exists());
}

#[test]
fn a_custom_kernel_needs_its_flag_in_any_stored_graph() {
    let desk = Desk::new();
    desk.write("kernel.fgt", include_str!("../../../../fixtures/emitters/kernel.fgt"));
    desk.run("compile kernel.fgt --emit fg");
    for command in ["run kernel.fg", "run kernel.fgt", "bench kernel.fg"] {
        let line = format!("{command} --device vulkan --random-inputs --dim N=3");
        desk.refuses(&line, 1, "it may not run the custom kernel \"scale and count\"; allow that with --allow-kernels");
    }
    assert!(
        desk.run("run kernel.fg --device vulkan --random-inputs --dim N=3 --allow-kernels").out.starts_with("total")
    );
}

#[cfg(feature = "media")]
#[test]
fn a_host_needs_its_flag_and_cannot_redirect() {
    use std::io::{BufRead, BufReader, Write};

    let (desk, server) = (Desk::new(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let host = server.local_addr().unwrap();
    let answers = [("200 OK", "[1]"), ("200 OK", "[5]"), ("302 Found\r\nLocation: /elsewhere", "[9]")];
    std::thread::spawn(move || {
        for ((status, body), stream) in answers.into_iter().zip(server.incoming()) {
            let mut stream = stream.unwrap();
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 3\r\nConnection: close\r\n\r\n{body}").unwrap();
        }
    });
    let desk = Desk { environment: vec![("NO_PROXY", "127.0.0.1"), ("no_proxy", "127.0.0.1")], ..desk };
    desk.write("ask.lux", format!("print(sum(read_array(\"http://{host}/x.json\")))"));
    desk.run("compile ask.lux --emit fg");
    desk.refuses(
        "run ask.fg --device cpu --allow-host example.test --allow-read /",
        1,
        &format!("may not ask the host \"{host}\""),
    );
    assert!(desk.run(&format!("run ask.fg --device cpu --allow-host {host}")).out.starts_with('5'));
    desk.refuses(&format!("run ask.fg --device cpu --allow-host {host}"), 1, "redirect");
}

#[test]
fn a_token_hands_rights_down_to_a_signed_file() {
    let desk = copying();
    ["owner", "team", "author"].iter().for_each(|name| _ = desk.run(&format!("key {name}")));
    #[cfg(unix)]
    assert_eq!(std::os::unix::fs::MetadataExt::mode(&desk.path("owner.key").metadata().unwrap()) & 0o777, 0o600);
    desk.refuses("key owner", 1, "a key is never replaced");
    desk.refuses("grant --key owner.key --to team.pub -o team.key", 1, "would overwrite a secret key");

    desk.run("grant --key owner.key --to team.pub --allow-read . --allow-write out --device cpu,ref --expires 1h -o team.token");
    let delegate = "grant --from team.token --key team.key --to author.pub --allow-read in --allow-write out";
    desk.refuses(&format!("{delegate} --allow-write in"), 1, "is wider than the one before it: it adds writing");
    desk.refuses(&format!("{delegate} --expires 2h"), 1, "it expires later");
    desk.refuses(&delegate.replace("team.key", "author.key"), 1, "the token is for");
    desk.run(&format!("{delegate} --device cpu -o author.token"));

    let run = "run copy.fg --trust owner.pub --token author.token";
    desk.refuses(run, 1, "copy.fg: it is not signed");
    desk.run("sign copy.fg --key team.key");
    desk.refuses(run, 1, "author.token: the token is for");
    desk.run("sign copy.fg --key author.key");
    assert_eq!(
        desk.json("inspect copy.fg --json")["signer"],
        String::from_utf8(desk.read("author.pub")).unwrap().trim()
    );
    desk.refuses(&run.replace("owner", "team"), 1, "comes from a key that is not trusted");
    desk.refuses("run copy.fg --trust owner.pub", 1, "its signer is not trusted");
    desk.refuses("run copy.fg --trust author.pub", 1, "it may not write");
    desk.refuses(&format!("{run} --device ref"), 1, "the token allows cpu, and not ref");
    assert!(!desk.path("out/sum.json").exists());
    desk.run(&format!("{run} --receipt receipt.json"));
    let receipt: serde_json::Value = serde_json::from_slice(&desk.read("receipt.json")).unwrap();
    assert_eq!((&*desk.read("out/sum.json"), &receipt["device"]), (&b"3\n"[..], &"cpu".into()));

    desk.run(&format!("{delegate} --max-joules 0 -o poor.token"));
    desk.refuses(&format!("{} --max-joules 9", run.replace("author.token", "poor.token")), 1, "budget");
    desk.run(&format!("{delegate} --expires 0s -o old.token"));
    desk.refuses(&run.replace("author.token", "old.token"), 1, "link 2 of the token expired");

    // Another sound file, which the signature is not for.
    desk.write("copy.lux", COPY.replace("sum(", "max("));
    desk.run("compile copy.lux --emit fg");
    desk.refuses(run, 1, "the file has changed since it was signed");
}
