//! Paths, hosts and signatures through the public functions, and the files of version 1.

use flowg_rights::{Effect, Grant, PublicKey, Rights, SecretKey, Signature, Token};

#[test]
fn a_host_is_matched_whole() {
    let rights =
        Rights::new(Grant::new().host("Data.test").unwrap().host("[::1]:8080").unwrap().host("b.test:443").unwrap());
    let allows = |url| rights.check(&Effect::reading(url)).is_ok();
    assert!(
        ["http://data.test", "HTTPS://user:pw@DATA.test:9/x?y", "http://[::1]:8080/", "https://b.test/"]
            .into_iter()
            .all(allows)
    );
    let others = [
        "http://data.test.other.test/",
        "http://x.data.test/",
        "http://data.test@other.test/",
        "http://other.test/@data.test",
    ];
    assert!(
        !others
            .into_iter()
            .chain(["http://other.test#@data.test", "http://[::1]/", "http://b.test/", "data.test"])
            .any(allows)
    );
    assert!(Grant::new().host("https://data.test/").is_err());
}

#[cfg(unix)]
#[test]
fn a_path_cannot_leave_its_grant() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    ["in/deep", "inner", "out"].iter().for_each(|name| std::fs::create_dir_all(path(name)).unwrap());
    for (target, link) in [("out", "in/away"), ("out/new", "in/dangling"), ("in/deep", "in/near"), ("in", "door")] {
        std::os::unix::fs::symlink(path(target), path(link)).unwrap();
    }
    let allows = |rights: &Rights, name: &str| rights.check(&Effect::Write(path(name).display().to_string())).is_ok();
    let rights = Rights::new(Grant::new().write(path("in")).unwrap());
    for name in ["in/new", "in/deep/../new", "in/near/new", "door/new", "in/missing/new"] {
        assert!(allows(&rights, name), "{name}");
    }
    for name in
        ["inner/new", "in/../out/new", "in/away/new", "in/away/../new", "in/dangling", "in/missing/../../out/new"]
    {
        assert!(!allows(&rights, name), "{name}");
    }
    assert!(rights.check(&Effect::Read(path("in/new").display().to_string())).is_err());

    // By its letters this link of the chain narrows the first, but it leads out of it.
    let key = SecretKey::generate().unwrap();
    let token = Token::issue(&key, key.public(), Grant::new().write(path("in")).unwrap());
    let token = token.delegate(
        &key,
        key.public(),
        Grant::new().write(path("in/away")).unwrap().write(path("in/deep")).unwrap(),
    );
    let rights = Rights::default().with_token(&token.unwrap(), &[key.public()], key.public()).unwrap();
    assert_eq!(["in/away/new", "in/new", "in/deep/new"].map(|name| allows(&rights, name)), [false, false, true]);
}

#[test]
fn a_signature_covers_every_byte() {
    let (key, file) = (SecretKey::generate().unwrap(), Vec::from_iter(0..40));
    let signature: Signature = Signature::of(&file, &key).to_string().parse().unwrap();
    assert_eq!(signature.check(&file).unwrap(), key.public());
    for at in 0..file.len() {
        let changed = [&file[..at], &[file[at] ^ 1], &file[at + 1..]].concat();
        assert!(signature.check(&changed).is_err() && signature.check(&file[..at]).is_err(), "byte {at}");
    }
}

#[test]
fn version_1_stays_readable() {
    // The first test vector of RFC 8032.
    let secret = "flowg-secret-key-1 9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60\r\n";
    let public: PublicKey =
        "flowg-public-key-1 d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a".parse().unwrap();
    assert_eq!(secret.parse::<SecretKey>().unwrap().public(), public);
    assert_eq!(
        secret.parse::<PublicKey>().unwrap_err().to_string(),
        "this is a secret key; give the .pub file beside it"
    );

    let signature: Signature = include_str!("../../../fixtures/rights/v1.sig").parse().unwrap();
    assert_eq!(signature.check(b"signed bytes").unwrap(), public);
    let token: Token = include_str!("../../../fixtures/rights/v1.token").parse().unwrap();
    let rights = Rights::default().with_token(&token, &[public], public).unwrap();
    assert_eq!((rights.devices().unwrap(), rights.max_joules()), (&["cpu".to_string()][..], Some(2.5)));
    assert!(
        rights.check(&Effect::reading("https://example.com/")).is_ok()
            && rights.check(&Effect::Kernel("k".into())).is_err()
    );
}
