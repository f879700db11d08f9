//! What compute-sanitizer is told: to a mock of it anywhere, and to the tool itself on a GPU.

use std::path::Path;
use std::process::Command;

use crate::programs::{ROOT, compile, library_folder, succeed};
use crate::rig::{Rig, assert_has};

#[test]
fn a_mock_tool_sees_exactly_the_live_blocks() {
    let tool = compile("mock_tool.c", "mock_tool.so", &["-shared", "-fPIC"]);
    let stand_ins = tool.with_file_name("stand_ins");
    succeed(Command::new(Path::new(ROOT).join("c_tests/stand_ins/build.sh")).arg(&stand_ins));
    let driver = stand_ins.join("cuda/libcuda.so.1");
    let libraries = [tool.to_str().unwrap(), driver.to_str().unwrap(), "-lvralloc"];
    let program = compile("under_mock_tool.c", "under_mock_tool", &libraries);
    let run = |options: &str| {
        let mut command = Command::new(&program);
        command.env("LD_LIBRARY_PATH", stand_ins.join("cuda")).env("VRALLOC_CONF", options);
        command
    };
    for strategy in ["auto", "bins"] {
        let mut command = run(&format!("sanitizer:true,strategy:{strategy}"));
        let warning = succeed(command.env("NVTX_INJECTION64_PATH", &tool));
        assert_eq!(
            warning,
            "vralloc: compute-sanitizer cannot see the blocks of the strategy pages\n"
        );
    }
    let alone = run("sanitizer:true").env_remove("NVTX_INJECTION64_PATH").output().unwrap();
    assert_has(&String::from_utf8_lossy(&alone.stderr), "compute-sanitizer is not attached");
}

#[test]
fn the_option_pads_blocks_so_that_an_overrun_misses_the_next_one() {
    let rig = Rig::host("sanitizer:true");
    let [first, second] = [(); 2].map(|()| rig.allocate(4096));
    assert!(first.len == 4096 && second.start > first.end());
}

#[test]
#[ignore = "needs an NVIDIA GPU, nvcc and compute-sanitizer"]
fn the_real_tool_finds_overruns_and_uses_after_free() {
    let script = Path::new(ROOT).join("tests/diagnostics/sanitizer.sh");
    succeed(Command::new(script).arg(library_folder()));
}
