//! `verify`, `repair` and `log` on a damaged store.

use std::{collections::BTreeMap, fs, path::PathBuf};

use crate::fixture::{Fixture, both_ways};

fn files(walq: &Fixture) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = walq.store.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn a_sound_store_verifies() {
    both_ways(|walq| {
        walq.ok("enqueue jobs x");
        assert!(walq.ok("verify").starts_with("ok: "));
        assert_eq!(walq.json("verify")[0]["messages"], 1);
    });
}

#[test]
fn damage_is_found_and_the_rest_salvaged_without_a_write_to_the_store() {
    let walq = Fixture::new();
    let ids =
        ["first-body", "second-body", "third-body"].map(|b| walq.ok(&format!("enqueue jobs {b}")));
    let (path, mut bytes, at) = files(&walq)
        .into_iter()
        .find_map(|(path, bytes)| {
            let at = bytes.windows(11).position(|window| window == b"second-body")?;
            Some((path, bytes, at))
        })
        .unwrap();
    bytes[at] ^= 1;
    fs::write(&path, bytes).unwrap();
    let before = files(&walq);

    let verified = walq.run("verify").fails(1, "walq repair");
    assert!(verified.stdout.contains(path.file_name().unwrap().to_str().unwrap()), "{verified:?}");
    walq.run("log");
    assert!(walq.ok("repair --to repaired").contains("damaged"));
    assert!(files(&walq) == before);

    walq.ok("verify -s repaired");
    for (id, body) in [(&ids[0], "first-body"), (&ids[2], "third-body")] {
        assert_eq!(walq.json(&format!("show {id} -s repaired"))[0]["body"], body);
    }
}
