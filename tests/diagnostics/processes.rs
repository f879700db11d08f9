//! Recordings and leak lists of whole processes: killed, forked, short of disk, and at exit.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;
use vralloc::trace::Reader;

use crate::programs::{compile, succeed};
use crate::recording::read;
use crate::rig::assert_has;

static ACTOR: LazyLock<PathBuf> = LazyLock::new(|| compile("actor.c", "actor", &["-lvralloc"]));

struct Stage(TempDir);

impl Stage {
    fn new() -> Stage {
        Stage(tempfile::tempdir().unwrap())
    }

    fn command(&self, options: &str, script: &str) -> Command {
        let mut command = Command::new(&*ACTOR);
        command.current_dir(&self.0).env("VRALLOC_CONF", options).args(script.split(' '));
        command
    }

    /// It ends when the last process that has its standard error does.
    #[track_caller]
    fn record(&self, script: &str) -> String {
        succeed(&mut self.command("record:run.vrec", script))
    }

    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(&self.0).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    fn calls(&self, name: &str) -> usize {
        read(&self.0.path().join(name)).len()
    }

    fn stopped_early(&self) -> bool {
        let file = File::open(self.0.path().join("run.vrec")).unwrap();
        Reader::new(file).unwrap().header().stopped_early
    }

    /// The calls in `run.vrec`, then those in the one other file.
    #[track_caller]
    fn calls_of_two(&self) -> [usize; 2] {
        let mut names = self.names();
        names.retain(|name| name != "run.vrec");
        assert!(
            names.len() == 1 && names[0].starts_with("run.") && names[0].ends_with(".vrec"),
            "{names:?}"
        );
        [self.calls("run.vrec"), self.calls(&names[0])]
    }
}

#[test]
fn a_killed_process_loses_no_call() {
    let stage = Stage::new();
    let status = stage.command("record:run.vrec", "10000 kill").status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGKILL));
    assert_eq!((stage.calls("run.vrec"), stage.stopped_early()), (20_000, false));
}

#[test]
fn frees_in_destructors_are_recorded() {
    let stage = Stage::new();
    stage.record("late");
    assert_eq!(stage.calls("run.vrec"), 2);
}

#[test]
fn a_second_run_replaces_the_first_and_one_that_allocates_nothing_does_not() {
    let stage = Stage::new();
    for script in ["1000", "3", "set leaks:false"] {
        assert_eq!(stage.record(script), "");
    }
    assert_eq!((stage.names(), stage.calls("run.vrec")), (vec!["run.vrec".into()], 6));
}

#[test]
fn no_relative_overwrites_a_recording() {
    for (script, calls) in [
        ("1 child 7 2", [6, 14]),
        ("3 exec 7", [6, 14]),
        ("3 orphan 7", [6, 14]),
        ("3 tidy orphan 7 nap", [6, 14]),
        ("nap child 7 3", [14, 6]),
    ] {
        let stage = Stage::new();
        assert_has(&stage.record(script), "run.vrec is taken; writing ");
        assert_eq!(stage.calls_of_two(), calls, "{script}");
    }
}

#[test]
fn a_child_forked_before_the_first_allocation_records_apart() {
    let stage = Stage::new();
    succeed(&mut stage.command("", "set record:run.vrec fork 7 3"));
    assert_eq!(stage.calls_of_two(), [6, 14]);
}

#[test]
fn a_child_forked_later_leaves_the_file_alone_as_it_exits() {
    let stage = Stage::new();
    stage.record("late 300 fork 0 300");
    assert_eq!((stage.names().len(), stage.calls("run.vrec")), (1, 1202));
}

#[test]
fn a_path_names_the_host_the_process_and_the_rank() {
    let stage = Stage::new();
    let mut command = stage.command("record:%h-%p-%r-100%%", "1");
    let mut child = command.env_remove("RANK").env("OMPI_COMM_WORLD_RANK", "5").spawn().unwrap();
    assert!(child.wait().unwrap().success());
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(stage.names(), [format!("{}-{}-5-100%", host.trim(), child.id())]);
}

#[test]
fn a_file_that_may_grow_no_more_ends_the_recording_and_not_the_program() {
    let stage = Stage::new();
    // The host's pages are a file too, which the limit would cover.
    let complaint = stage.record("set strategy:segments fsize 900000 30000");
    assert!(
        complaint.contains("run.vrec stops here") && complaint.lines().count() == 1,
        "{complaint}"
    );
    assert!(stage.stopped_early() && stage.calls("run.vrec") > 1000);
    assert_has(&Stage::new().record("set strategy:segments fsize 0 10"), "cannot record to ");
}

#[test]
#[ignore = "needs the right to mount a tmpfs in a user namespace"]
fn a_full_disk_ends_the_recording_and_not_the_program() {
    let stage = Stage::new();
    // The small disk is seen by this one shell alone, and goes with it.
    let mut shell = Command::new("unshare");
    shell.args(["--map-root-user", "--mount", "sh", "-c"]).current_dir(&stage.0);
    shell.arg(
        "mkdir disk && mount -t tmpfs -o size=900k none disk && \"$0\" 30000 && cp disk/run.vrec .",
    );
    let complaint = succeed(shell.arg(&*ACTOR).env("VRALLOC_CONF", "record:disk/run.vrec"));
    assert_has(&complaint, "No space left");
    assert!(stage.stopped_early() && stage.calls("run.vrec") > 1000);
}

#[test]
fn a_descriptor_that_the_program_has_reused_is_not_written() {
    let stage = Stage::new();
    assert_has(&stage.record("1 close theirs 10000"), "the program has closed the file");
    assert!(stage.stopped_early());
    assert_eq!(std::fs::read(stage.0.path().join("theirs")).unwrap(), b"");
}

#[test]
fn a_bad_path_in_the_environment_is_one_warning() {
    let complaint = succeed(&mut Stage::new().command("record:no/run.vrec", "1000"));
    assert!(complaint.contains("no/run.vrec: No such file") && complaint.lines().count() == 1);
}

#[test]
fn leaks_are_listed_by_tag_after_the_destructors_however_it_is_linked() {
    let linked_statically = compile("actor.c", "actor_static", &["-l:libvralloc.a"]);
    for actor in [&*ACTOR, &linked_statically] {
        let leaks = |script: &str| {
            succeed(Command::new(actor).env("VRALLOC_CONF", "leaks:true").args(script.split(' ')))
        };
        let expected = "never freed:
  host: 3.00 MiB in 3 blocks
    \"cache\" 2.00 MiB in 2 blocks of up to 1.00 MiB
    \"model\" 1.00 MiB in 1 block\n";
        let list = leaks("late leak model leak cache leak cache fork 0");
        assert!(list.ends_with(expected) && list.lines().count() == 4, "{list}");
        assert_has(&leaks("late"), "freed every block");
        assert_eq!(leaks("set leaks:true"), "");
    }
}

#[test]
fn a_long_leak_list_ends_in_a_sum() {
    let script: Vec<String> = (0..25).map(|tag| format!("leak {tag}")).collect();
    let list = succeed(&mut Stage::new().command("leaks:true", &script.join(" ")));
    assert!(list.ends_with("    5.00 MiB in 5 blocks under 5 more tags\n"), "{list}");
}
