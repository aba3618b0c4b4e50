//! The Debian package and its systemd unit, installed into a scratch root.

use std::fs;
use std::process::Command;

use crate::support::*;

/// Runs a shell script in `folder`, and gives its output.
fn sh(folder: &Folder, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(folder.path("")).env("REPO", env!("CARGO_MANIFEST_DIR"));
    let output = command.env("BINARY", env!("CARGO_BIN_EXE_shunter")).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "`{script}` failed:\n{stdout}{stderr}");
    stdout + &stderr
}

#[test]
#[ignore = "needs root, dpkg-dev, man and systemd-analyze"]
fn the_package_installs_and_an_upgrade_keeps_edits() {
    let folder = ["etc/passwd", "etc/group", "var/lib/dpkg/status"]
        .iter()
        .fold(Folder::new(), |folder, name| folder.file(&format!("root/{name}"), ""));
    let dpkg = "dpkg --root=$PWD/root --log=dpkg.log --force-script-chrootless --force-depends --force-confold";
    sh(&folder, "export DPKG_DEB_COMPRESSOR_TYPE=none; \"$REPO/packaging/build-deb\" \"$BINARY\" .");
    sh(&folder, &format!("{dpkg} --install shunter_*.deb"));

    sh(&folder, "grep '^shunter:.*nologin' root/etc/passwd");
    sh(&folder, "root/usr/bin/shunter check root/etc/shunter/conf/shunter.toml");
    assert!(sh(&folder, "man -M root/usr/share/man shunter-serve").contains("--worker"));
    let completions = "bash -c '. root/usr/share/bash-completion/completions/shunter; complete -p shunter'";
    assert!(sh(&folder, completions).contains("_shunter"));

    // The rest of a system, as far as the unit names it.
    sh(&folder, "cp /lib/systemd/system/*.target root/lib/systemd/system");
    assert_eq!(sh(&folder, "systemd-analyze verify --root=root --man=no shunter.service"), "");
    sh(&folder, "systemd-analyze security --offline=true --threshold=19 root/lib/systemd/system/shunter.service");

    // The next version changes every script, of which the operator has edited one.
    let (edited, untouched) =
        ("root/etc/shunter/policies/round_robin.rhai", "root/etc/shunter/policies/rank_pinned.rhai");
    sh(&folder, &format!("echo '// mine' >> {edited}; echo '# mine' >> root/etc/shunter/conf/shunter.toml"));
    sh(&folder, "dpkg-deb -R shunter_*.deb next; sed -i 's/^Version: .*/&+1/' next/DEBIAN/control");
    sh(&folder, "sed -i '$a // new' next/etc/shunter/policies/*; dpkg-deb -Znone --build next next.deb");
    sh(&folder, &format!("{dpkg} --install next.deb"));
    let text = |name| fs::read_to_string(folder.path(name)).unwrap();
    assert!(text(edited).ends_with("// mine\n") && text(untouched).ends_with("// new\n"));
    assert!(text("root/etc/shunter/conf/shunter.toml").ends_with("# mine\n"));

    sh(&folder, &format!("{dpkg} --purge shunter; test ! -e root/etc/shunter; test ! -e root/usr/bin/shunter"));
}
