//! Runs the C contract suite of `c_tests/` on the host, on the stand-in drivers and on a real GPU.

use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// The folder of the suite and the stand-ins.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("c_tests");
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c_suite");
    // Cargo leaves libvralloc.so beside this test.
    let library = env::current_exe().expect("the test has a path").with_file_name("");
    // An earlier build may have had the HIP headers.
    let _ = fs::remove_dir_all(&out);
    let build = |script: &str, arguments: &[&Path]| {
        let status = Command::new(sources.join(script)).args(arguments).status();
        assert!(status.expect("bash is installed").success(), "c_tests/{script} failed");
    };
    build("build.sh", &[&out, &library]);
    build("stand_ins/build.sh", &[&out]);
    out
});

/// Unlike `eprintln!`, this is shown for a test that passes.
fn report(line: &str) {
    let _ = writeln!(stderr(), "{line}");
}

fn run_suite(target: &str, stand_in: Option<&str>) {
    let mut suite = Command::new(BUILT.join("suite"));
    let place = stand_in.map_or(target.to_owned(), |name| format!("the {name} stand-in"));
    if let Some(folder) = stand_in.map(|name| BUILT.join(name)) {
        assert!(folder.exists(), "{place} was not built: set VRALLOC_HIP_INCLUDE");
        suite.env("LD_LIBRARY_PATH", folder);
    } else if target != "host" {
        suite.args(["-b", "50"]);
    }
    let output = suite.arg(target).output().expect("the suite was built");
    let text = String::from_utf8_lossy(&output.stdout);
    let summary = text.lines().last().unwrap_or_default();
    let is_news = |line: &&str| !line.starts_with("ok ") && !line.starts_with("skipped ");
    let news: Vec<&str> = text.lines().filter(is_news).collect();
    let complaints = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "on {place}: {}\n{complaints}", news.join("\n"));
    report(&format!("C suite on {place}: {summary}"));
}

#[test]
fn on_the_host() {
    run_suite("host", None);
}

#[test]
fn on_the_cuda_stand_in() {
    run_suite("cuda", Some("cuda"));
}

#[test]
#[ignore = "needs HIP's headers, in the folder that VRALLOC_HIP_INCLUDE names"]
fn on_the_rocm_6_stand_in() {
    run_suite("hip", Some("hip6"));
}

#[test]
#[ignore = "needs HIP's headers, in the folder that VRALLOC_HIP_INCLUDE names"]
fn on_the_rocm_7_stand_in() {
    run_suite("hip", Some("hip7"));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_a_real_cuda_gpu() {
    run_suite("cuda", None);
}
